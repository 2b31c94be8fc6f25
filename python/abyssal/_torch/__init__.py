"""A back end made of PyTorch's operators, for devices that have a plug-in.

Every shape in a forward pass is one of a few that are known beforehand, and nothing is read back.
"""

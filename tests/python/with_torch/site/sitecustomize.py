"""Lends a Python that has PyTorch, and its subprocesses, the virtual environment's packages."""

import os
import site

site.addsitedir(os.environ["ABYSSAL_SITE_PACKAGES"])

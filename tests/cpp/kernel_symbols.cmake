# The linker keeps one copy of each inline function. If a kernel file exported one, built with its own
# flags, the rest of the library could end up calling instructions that the CPU lacks.
execute_process(COMMAND ${NM} --demangle ${OBJECTS} OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
if(NOT symbols MATCHES "kAvx2Table|kNeonTable")
  message(FATAL_ERROR "these are not the kernel objects: ${OBJECTS}")
endif()
string(REGEX MATCHALL " [TW] [^\n]*" exported "${symbols}")
if(exported)
  message(FATAL_ERROR "kernel files export functions: ${exported}")
endif()

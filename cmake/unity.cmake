# Most of a small file's build time goes to the headers, and to the templates that its neighbours use too.
# So the target's sources are compiled a folder at a time, and their file-local names must differ.
# Those that match the pattern after APART stay alone, as do those that have flags of their own.
function(abyssal_merge_sources target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" APART "")
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP
                        UNITY_BUILD_CODE_BEFORE_INCLUDE "// NOLINTNEXTLINE(bugprone-suspicious-include)")
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.(cpp|cu)$")
  if(arg_APART)
    list(FILTER sources EXCLUDE REGEX "${arg_APART}")
  endif()
  foreach(source IN LISTS sources)
    set(group all)
    if(source MATCHES "^([a-z_]+)/")
      set(group ${CMAKE_MATCH_1})
    endif()
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

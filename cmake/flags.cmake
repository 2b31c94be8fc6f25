set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # By relative paths, so that a copy of the source finds what another has built. And whatever the locale, since
  # pip sets one where the shell has none.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_SLOPPINESS=locale ${CCACHE})
endif()

# Only the code may fuse a multiply with an add: results must not depend on how a loop was unrolled.
# Nothing reads errno or the floating-point flags, and saying so lets loops with selects vectorise.
set(options -Wall -Wextra -ffp-contract=off -fno-math-errno -fno-trapping-math
            -fno-semantic-interposition)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${options}>")

if(ABYSSAL_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
endif()
if(ABYSSAL_LIBFUZZER)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

set(ABYSSAL_X86 OFF)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(ABYSSAL_X86 ON)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(ABYSSAL_ARM ON)
endif()
# The tuning keeps GCC from splitting unaligned loads, and from halving AVX-512's width.
set(ABYSSAL_AVX2_FLAGS -mavx2 -mfma -mf16c -mtune=skylake)
set(ABYSSAL_AVX512_FLAGS ${ABYSSAL_AVX2_FLAGS} -mavx512f -mavx512bw -mavx512dq -mavx512vl
                         -mprefer-vector-width=512)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  list(APPEND ABYSSAL_AVX512_FLAGS -Wno-maybe-uninitialized)  # Raised by GCC 12's own intrinsics.
endif()

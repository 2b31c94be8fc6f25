# Every source in these folders is built. Those that need a compiler, a library or flags of their own are added below.
set(folders core formats parallel backend backend/host backend/reference backend/cpu check checkpoint checkpoint/gguf
            weights load engine engine/disk ops tools)
list(TRANSFORM folders APPEND /*.cpp)
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${folders})
file(GLOB_RECURSE model_sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} model/*.cpp)
list(APPEND sources ${model_sources})
list(REMOVE_ITEM sources ops/gpu_absent.cpp)

# Code that runs once a load or once a layer gains nothing from more than -O1, and builds in half the time.
set(cold
  check/
  "checkpoint/(check|json|quantization_|safetensors)"
  "checkpoint/gguf/(archive|config|naming|release|splitting|tokenizer)"
  engine/disk/
  load/
  model/
  "ops/(lightning|mqa|operators|scoring)"
  "tools/(attention|profiler|speed)"
  "weights/(check|convert|expert_(pools|store)|mapped_|parallel_|read_|weight_)"
)
list(JOIN cold | cold)
set(cold_sources ${sources})
list(FILTER cold_sources INCLUDE REGEX "^(${cold})")
list(REMOVE_ITEM sources ${cold_sources})

add_library(abyssal_cold OBJECT ${cold_sources})
target_compile_options(abyssal_cold PRIVATE $<$<CONFIG:Release>:-O1>)
abyssal_merge_sources(abyssal_cold)

add_library(abyssal STATIC ${sources} $<TARGET_OBJECTS:abyssal_cold>)
add_library(abyssal::abyssal ALIAS abyssal)
target_compile_features(abyssal PUBLIC cxx_std_20)
# What the compiler inlines into the CPU's tuned loops should not depend on their neighbours.
abyssal_merge_sources(abyssal APART ^backend/cpu/)
# As an option of this file alone, so that build trees still share every other object.
set_source_files_properties(core/checksum.cpp PROPERTIES COMPILE_OPTIONS "-isystem;${PROJECT_BINARY_DIR}/xxhash")
set_source_files_properties(core/version.cpp PROPERTIES COMPILE_DEFINITIONS ABYSSAL_VERSION="${PROJECT_VERSION}")

foreach(target abyssal abyssal_cold)
  target_include_directories(${target} PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> PRIVATE .)
  target_link_libraries(${target} PRIVATE Threads::Threads $<BUILD_INTERFACE:abyssal_json>)
endforeach()

if(MPI_CXX_FOUND)
  target_sources(abyssal PRIVATE parallel/mpi/host_communicator.cpp parallel/mpi/watchdog.cpp parallel/mpi/world.cpp)
  target_link_libraries(abyssal PRIVATE MPI::MPI_CXX)
else()
  target_sources(abyssal PRIVATE parallel/mpi/absent.cpp)
endif()

if(ABYSSAL_GPU)
  include(cuda.cmake)
else()
  target_sources(abyssal PRIVATE backend/cuda/absent.cpp ops/gpu_absent.cpp)
endif()

# One file for each instruction set, which alone is compiled with that set's flags.
if(ABYSSAL_X86)
  add_library(abyssal_kernels OBJECT
    backend/cpu/x86/amx.cpp
    backend/cpu/x86/avx2.cpp
    backend/cpu/x86/avx512.cpp
    backend/cpu/x86/avx512_bf16.cpp
    backend/cpu/x86/avx512_vbmi.cpp
    backend/cpu/x86/avx512_vnni.cpp
    backend/cpu/x86/avx_vnni.cpp
  )
  set_source_files_properties(backend/cpu/x86/avx2.cpp PROPERTIES
                              COMPILE_OPTIONS "${ABYSSAL_AVX2_FLAGS}")
  set_source_files_properties(backend/cpu/x86/avx512.cpp PROPERTIES
                              COMPILE_OPTIONS "${ABYSSAL_AVX512_FLAGS}")
  set_source_files_properties(backend/cpu/x86/avx512_bf16.cpp PROPERTIES
                              COMPILE_OPTIONS "${ABYSSAL_AVX512_FLAGS};-mavx512bf16")
  set_source_files_properties(backend/cpu/x86/avx512_vnni.cpp backend/cpu/x86/amx.cpp PROPERTIES
                              COMPILE_OPTIONS "${ABYSSAL_AVX512_FLAGS};-mavx512vnni")
  set_source_files_properties(backend/cpu/x86/avx512_vbmi.cpp PROPERTIES
                              COMPILE_OPTIONS "${ABYSSAL_AVX512_FLAGS};-mavx512vnni;-mavx512vbmi")
  set_source_files_properties(backend/cpu/x86/avx_vnni.cpp PROPERTIES
                              COMPILE_OPTIONS "${ABYSSAL_AVX2_FLAGS};-mavxvnni")
elseif(ABYSSAL_ARM)
  add_library(abyssal_kernels OBJECT
    backend/cpu/arm/dotprod.cpp
    backend/cpu/arm/i8mm.cpp
    backend/cpu/arm/neon.cpp
  )
  # GCC's early scheduling pass hoists a loop's loads until its sums spill.
  target_compile_options(abyssal_kernels PRIVATE -mtune=neoverse-n1 $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  set_source_files_properties(backend/cpu/arm/dotprod.cpp PROPERTIES
                              COMPILE_OPTIONS -march=armv8.2-a+dotprod)
  set_source_files_properties(backend/cpu/arm/i8mm.cpp PROPERTIES
                              COMPILE_OPTIONS -march=armv8.2-a+dotprod+i8mm+bf16)
  if(KleidiAI_FOUND)
    target_sources(abyssal PRIVATE backend/cpu/arm/kleidiai.cpp)
    target_link_libraries(abyssal PRIVATE KleidiAI::kleidiai)
    set_source_files_properties(backend/cpu/instruction_sets.cpp PROPERTIES
                                COMPILE_DEFINITIONS ABYSSAL_KLEIDIAI)
  endif()
endif()
if(TARGET abyssal_kernels)
  target_include_directories(abyssal_kernels PRIVATE .)
  if(ABYSSAL_SANITIZE)  # These double the time to build and to run, and ASan sees every access anyway.
    target_compile_options(abyssal_kernels PRIVATE
                           -fno-sanitize=null,alignment,pointer-overflow,object-size,nonnull-attribute)
  endif()
  target_sources(abyssal PRIVATE $<TARGET_OBJECTS:abyssal_kernels>)
endif()

if(ABYSSAL_SANITIZE_THREADS)
  set(flags -fsanitize=thread -O1 -g1)
  target_compile_options(abyssal PUBLIC ${flags})
  target_compile_options(abyssal_cold PRIVATE ${flags})
  target_link_options(abyssal PUBLIC -fsanitize=thread)
  # All sets share out their work alike, so the newer ones stay as the release build has cached them.
  set_property(SOURCE backend/cpu/x86/avx2.cpp backend/cpu/arm/neon.cpp APPEND PROPERTY COMPILE_OPTIONS ${flags})
endif()

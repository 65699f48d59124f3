cmake_minimum_required(VERSION 3.20)
project(baton_kernels LANGUAGES CXX)

find_package(Threads REQUIRED)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NOMINSIZE
  module.cpp batch.cpp cores.cpp experts.cpp lora.cpp machine.cpp memory.cpp routing.cpp states.cpp threads.cpp
  weight.cpp weight_block.cpp portable.cpp)
target_link_libraries(_native PRIVATE Threads::Threads)
target_compile_options(_native PRIVATE -Wall -Wextra -ffp-contract=fast -fno-math-errno -fno-strict-aliasing)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_sources(_native PRIVATE avx2.cpp avx512.cpp)
  target_compile_definitions(_native PRIVATE BATON_X86)
  set_source_files_properties(avx2.cpp PROPERTIES COMPILE_OPTIONS "-mavx2;-mfma;-mf16c")
  # GCC 12 warns of uninitialised values inside its own AVX-512 header.
  set_source_files_properties(avx512.cpp PROPERTIES COMPILE_OPTIONS
    "-mavx512f;-mavx512bw;-mavx512bf16;-mavx512vnni;-mfma;$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
endif()

install(TARGETS _native LIBRARY DESTINATION baton/kernels/cpu)

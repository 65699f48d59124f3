# Each extension is a project of its own, built from here, so that its failure cannot fail the wheel.
cmake_minimum_required(VERSION 3.20)
project(baton LANGUAGES NONE)

set(settings -DCMAKE_BUILD_TYPE=Release "-DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}")
if(SKBUILD)
  list(APPEND settings "-DPython_EXECUTABLE=${Python_EXECUTABLE}")
endif()

function(build_extension package warning)
  set(build "${CMAKE_BINARY_DIR}/${package}")
  execute_process(
    COMMAND "${CMAKE_COMMAND}" -S "${CMAKE_SOURCE_DIR}/lib/baton/${package}/csrc" -B "${build}"
            -G "${CMAKE_GENERATOR}" ${settings}
    RESULT_VARIABLE failed)
  if(NOT failed)
    execute_process(COMMAND "${CMAKE_COMMAND}" --build "${build}" RESULT_VARIABLE failed)
  endif()

  if(failed)
    message(WARNING "${warning}")
  else()
    install(SCRIPT "${build}/cmake_install.cmake")
  endif()
endfunction()

build_extension(kernels/cpu "The native kernels did not compile. Baton will use plain torch on CPUs, which is slower.")
build_extension(protocol "The native block hash did not compile. Baton will hash prompts in Python, which is slower.")

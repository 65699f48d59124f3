# The kernels are a project of their own, built from here, so that their failure cannot fail the wheel.
cmake_minimum_required(VERSION 3.20)
project(baton LANGUAGES NONE)

set(kernels "${CMAKE_BINARY_DIR}/kernels")
set(settings -DCMAKE_BUILD_TYPE=Release "-DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}")
if(SKBUILD)
  list(APPEND settings "-DPython_EXECUTABLE=${Python_EXECUTABLE}")
endif()

execute_process(
  COMMAND "${CMAKE_COMMAND}" -S "${CMAKE_SOURCE_DIR}/lib/baton/kernels/cpu/csrc" -B "${kernels}"
          -G "${CMAKE_GENERATOR}" ${settings}
  RESULT_VARIABLE failed)
if(NOT failed)
  execute_process(COMMAND "${CMAKE_COMMAND}" --build "${kernels}" RESULT_VARIABLE failed)
endif()

if(failed)
  message(WARNING "The native kernels did not compile. Baton will use plain torch on CPUs, which is slower.")
else()
  install(SCRIPT "${kernels}/cmake_install.cmake")
endif()

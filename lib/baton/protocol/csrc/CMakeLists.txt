cmake_minimum_required(VERSION 3.20)
project(baton_block_hash LANGUAGES CXX)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

Python_add_library(_block_hash MODULE WITH_SOABI module.cpp)
target_compile_features(_block_hash PRIVATE cxx_std_17)
target_compile_options(_block_hash PRIVATE -Wall -Wextra)

install(TARGETS _block_hash LIBRARY DESTINATION baton/protocol)

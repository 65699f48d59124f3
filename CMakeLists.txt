cmake_minimum_required(VERSION 3.20)
project(baton LANGUAGES NONE)

cmake_minimum_required(VERSION 3.18...3.31)
project(tpuinput LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

add_subdirectory(tpuinput/_config/words)
add_subdirectory(tpuinput/_sources/decoders)
add_subdirectory(tpuinput/_sources/parquet/native)
add_subdirectory(tpuinput/_parse/cells)
add_subdirectory(tpuinput/_parse/derived/native)
add_subdirectory(tpuinput/_parse/histories/native)
add_subdirectory(tpuinput/_parse/plain/native)
add_subdirectory(tpuinput/_batch/rows)
add_subdirectory(tpuinput/_pack/kernel)
add_subdirectory(tpuinput/tf/_sparsecore/op)
add_subdirectory(tpuinput/_analysis/counters)
add_subdirectory(tpuinput/_analysis/offline/native)

# `tpuinput launch --install` builds tpuinput again on each host, from these and the package.
install(FILES pyproject.toml CMakeLists.txt README.md DESTINATION tpuinput/_launch/project)

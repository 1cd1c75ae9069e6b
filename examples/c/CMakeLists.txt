# cmake -S examples/c -B build && cmake --build build
# With castiron's environment not activated, add -DCMAKE_PREFIX_PATH= and its folder.
cmake_minimum_required(VERSION 3.16)
project(castiron_examples C CXX)

find_package(castiron 0.1 REQUIRED)
find_package(Threads REQUIRED)

add_executable(predict predict.c)
target_link_libraries(predict PRIVATE castiron::castiron)

add_executable(embedded embedded.cpp)
target_compile_features(embedded PRIVATE cxx_std_17)
target_link_libraries(embedded PRIVATE castiron::castiron Threads::Threads)

add_executable(own_runner own_runner.c)
target_link_libraries(own_runner PRIVATE castiron::runner)

add_executable(generate generate/generate.c generate/token_ids.c)
target_link_libraries(generate PRIVATE castiron::castiron)

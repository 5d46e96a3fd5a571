cmake_minimum_required(VERSION 3.18)
project(train CXX)

find_package(Torch REQUIRED)
find_package(whynan REQUIRED)

add_executable(train train.cpp)
target_compile_features(train PRIVATE cxx_std_20)
target_compile_options(train PRIVATE -g1) # enough for line numbers
target_link_libraries(train PRIVATE ${TORCH_LIBRARIES} whynan::whynan)

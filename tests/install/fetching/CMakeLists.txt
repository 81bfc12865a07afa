# A project of a user's, which knows kiln only by a git URL.
cmake_minimum_required(VERSION 3.25)
project(app LANGUAGES CXX)

include(FetchContent)
# The folders are named only so that ccache finds the objects of the other tests.
FetchContent_Declare(kiln GIT_REPOSITORY ${KILN_URL} GIT_TAG main
                     SOURCE_DIR ${PROJECT_SOURCE_DIR}/../fetched BINARY_DIR ${PROJECT_SOURCE_DIR}/../fetched/build
                     PATCH_COMMAND ${CMAKE_COMMAND} -E make_directory build)
FetchContent_MakeAvailable(kiln)

add_executable(app main.cpp)
target_link_libraries(app PRIVATE kiln::kiln)

# In a game's own CMakeLists.txt: add_subdirectory(peerloom), then target_link_libraries(game PRIVATE peerloom::peerloom).
# With -DBUILD_SHARED_LIBS=ON it is the shared library that engines load.
cmake_minimum_required(VERSION 3.16)
project(peerloom LANGUAGES C)

find_package(Threads REQUIRED)

add_library(peerloom peerloom.c)
add_library(peerloom::peerloom ALIAS peerloom)
target_include_directories(peerloom PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(peerloom PRIVATE Threads::Threads)
set_target_properties(peerloom PROPERTIES
    C_STANDARD 99
    C_VISIBILITY_PRESET hidden
    DEFINE_SYMBOL PEERLOOM_EXPORT
    POSITION_INDEPENDENT_CODE ON)
if(WIN32 AND BUILD_SHARED_LIBS)
    set_target_properties(peerloom PROPERTIES PREFIX "")
    if(MINGW)
        target_link_options(peerloom PRIVATE -static) # Or it would need the compiler's own DLLs.
    endif()
endif()

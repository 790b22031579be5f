# llama-cpp-python forces llama.cpp's `common` library on, whatever -D says, and never loads it.
# CMake reads this file inside llama.cpp's project, where a plain variable wins.
set(LLAMA_BUILD_COMMON OFF)

# A notebook's kernel under conda has already loaded conda's libstdc++, which is often older than
# this compiler's. So each library carries a hidden copy of the parts that it uses.
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libstdc++.a
                OUTPUT_VARIABLE archive OUTPUT_STRIP_TRAILING_WHITESPACE)
if(EXISTS "${archive}")
    add_link_options(-static-libstdc++ "LINKER:--exclude-libs,libstdc++.a")
endif()

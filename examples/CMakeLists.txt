# The examples use kiln as any other project would: the public headers and the shared library. The time goes into
# LibTorch and kiln, so optimising the examples themselves would only slow the build.
add_compile_options(-O1)

add_library(digits_data STATIC digits/digits.cpp)
target_link_libraries(digits_data PUBLIC kiln::torch PRIVATE ZLIB::ZLIB)
foreach(step train classify)
  add_executable(digits_${step} digits/${step}.cpp)
  target_link_libraries(digits_${step} PRIVATE kiln::kiln digits_data)
endforeach()

add_executable(embed embed/embed.cpp)
target_link_libraries(embed PRIVATE kiln::kiln)

add_executable(chat chat/chat.cpp)
target_link_libraries(chat PRIVATE kiln::kiln)

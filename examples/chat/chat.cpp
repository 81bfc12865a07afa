// Streams a reply from the language model that export.py saved. It needs neither Python nor transformers.

#include <kiln/kiln.h>

#include <cstdint>
#include <exception>
#include <fstream>
#include <iostream>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

std::vector<std::string> read_texts(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("cannot open " + path);
  std::vector<std::string> texts;
  for (std::string text; std::getline(file, text, '\0');) texts.push_back(text);
  return texts;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::span arguments(argv, argc);
  if (arguments.size() < 4) throw std::runtime_error("usage: chat smollm2.pt tokens.txt ID...");
  const std::vector<std::string> texts = read_texts(arguments[2]);
  std::vector<std::int64_t> prompt;
  for (const char* id : arguments.subspan(3)) prompt.push_back(std::stoll(id));

  kiln::Generator chat(kiln::load(arguments[1]));
  chat.generate(prompt, {.max_new_tokens = 200}, [&](std::int64_t token) {
    std::cout << texts.at(token) << std::flush;
    return true;
  });
  std::cout << '\n';
  return 0;
} catch (const std::exception& error) {
  std::cerr << "chat: " << error.what() << '\n';
  return 1;
}

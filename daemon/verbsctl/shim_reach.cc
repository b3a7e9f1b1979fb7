#include "daemon/verbsctl/shim_reach.h"

#include <gelf.h>

#include <cstring>
#include <fstream>
#include <iostream>
#include <memory>
#include <optional>
#include <vector>

#include <absl/strings/escaping.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>

#include "daemon/verbsctl/installation.h"
#include "daemon/verbsctl/secure_execution.h"
#include "datapath/os/posix.h"

namespace verbsd::verbsctl {
namespace {

namespace fs = std::filesystem;

// Linux reads this much of a "#!" line, and follows this many in a row: see execve(2).
constexpr size_t kMaxScriptLine = 256;
constexpr int kMaxScriptDepth = 5;

struct ElfProgram {
  GElf_Ehdr header{};
  fs::path loader;  // It is empty if the file names none.
  bool is_static = false;
};

struct Obstacle {
  std::string cause;
  std::string remedy;
};

bool IsExecutableFile(const fs::path& path) {
  std::error_code ignored;
  return fs::is_regular_file(path, ignored) && eaccess(path.c_str(), X_OK) == 0;
}

// Searches as execvp does. The result is empty if there is no such program.
fs::path FindProgram(const std::string& name) {
  if (name.find('/') != name.npos) return name;
  const char* path = std::getenv("PATH");
  for (const absl::string_view dir :
       absl::StrSplit(path != nullptr ? path : "/bin:/usr/bin", ':')) {
    fs::path candidate = fs::path(std::string(dir)) / name;
    if (IsExecutableFile(candidate)) return candidate;
  }
  return {};
}

// Returns the program that a script's "#!" line leads to, or nothing if the file has no such line.
std::optional<fs::path> InterpreterOf(const fs::path& file) {
  std::array<char, kMaxScriptLine> line{};
  std::ifstream(file).get(line.data(), line.size());
  if (!std::string_view(line.data()).starts_with("#!")) return std::nullopt;
  const std::vector<std::string> words =
      absl::StrSplit(line.data() + 2, absl::ByAnyChar(" \t"), absl::SkipEmpty());
  if (words.empty()) return std::nullopt;
  const bool asks_env = words.size() == 2 && fs::path(words[0]).filename() == "env";
  return asks_env ? FindProgram(words[1]) : fs::path(words[0]);
}

// This flag tells a static-pie program from a dynamic loader, which names no loader either.
bool HasPieFlag(Elf* elf, const GElf_Phdr& dynamic) {
  Elf_Data* entries = elf_getdata_rawchunk(elf, static_cast<int64_t>(dynamic.p_offset),
                                           dynamic.p_filesz, ELF_T_DYN);
  GElf_Dyn entry{};
  for (int i = 0; gelf_getdyn(entries, i, &entry) != nullptr && entry.d_tag != DT_NULL; ++i) {
    if (entry.d_tag == DT_FLAGS_1) return (entry.d_un.d_val & DF_1_PIE) != 0;
  }
  return false;
}

std::string TextOfSegment(Elf* elf, const GElf_Phdr& segment) {
  const Elf_Data* data = elf_getdata_rawchunk(elf, static_cast<int64_t>(segment.p_offset),
                                              segment.p_filesz, ELF_T_BYTE);
  if (data == nullptr || data->d_size == 0) return "";
  const auto* text = static_cast<const char*>(data->d_buf);
  return {text, strnlen(text, data->d_size)};
}

// Returns nothing unless the file is a whole ELF program that can be read.
std::optional<ElfProgram> ReadElfProgram(const fs::path& path) {
  const UniqueFd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file) return std::nullopt;
  const auto size = static_cast<uint64_t>(lseek(file.get(), 0, SEEK_END));
  elf_version(EV_CURRENT);
  const std::unique_ptr<Elf, int (*)(Elf*)> elf(elf_begin(file.get(), ELF_C_READ, nullptr),
                                                elf_end);
  ElfProgram program;
  const GElf_Ehdr* header = gelf_getehdr(elf.get(), &program.header);
  if (header == nullptr || header->e_phnum == 0) return std::nullopt;
  if (header->e_type != ET_EXEC && header->e_type != ET_DYN) return std::nullopt;

  bool is_library = header->e_type == ET_DYN;
  for (int i = 0; i < header->e_phnum; ++i) {
    GElf_Phdr segment{};
    if (gelf_getphdr(elf.get(), i, &segment) == nullptr) return std::nullopt;
    if (segment.p_filesz > size - std::min(segment.p_offset, size)) return std::nullopt;
    if (segment.p_type == PT_DYNAMIC && HasPieFlag(elf.get(), segment)) is_library = false;
    if (segment.p_type != PT_INTERP) continue;
    program.loader = TextOfSegment(elf.get(), segment);
    if (program.loader.empty()) return std::nullopt;
  }
  program.is_static = program.loader.empty() && !is_library;
  return program;
}

std::optional<Obstacle> FindObstacleInElf(const fs::path& file, const ElfProgram& program,
                                          const GElf_Ehdr& shim) {
  const GElf_Ehdr& header = program.header;
  const std::string build_for_shim = "use a build for the architecture of verbsd";
  if (header.e_ident[EI_CLASS] != shim.e_ident[EI_CLASS]) {
    const char* bits = header.e_ident[EI_CLASS] == ELFCLASS32 ? "32" : "64";
    return Obstacle{absl::StrCat("is a ", bits, "-bit program"), build_for_shim};
  }
  if (header.e_machine != shim.e_machine || header.e_ident[EI_DATA] != shim.e_ident[EI_DATA]) {
    return Obstacle{"is built for another architecture", build_for_shim};
  }
  if (program.is_static) {
    return Obstacle{"is statically linked",
                    "link it dynamically, unless only the programs that it starts use RDMA"};
  }
  const fs::path& loader = program.loader.empty() ? file : program.loader;
  if (loader.filename().string().starts_with("ld-musl-")) {
    return Obstacle{"uses musl", "use a build for glibc"};
  }
  return std::nullopt;
}

std::optional<Obstacle> FindObstacle(const fs::path& file, const fs::path& shim) {
  const std::optional<ElfProgram> program = ReadElfProgram(file), library = ReadElfProgram(shim);
  if (program && library) {
    if (auto obstacle = FindObstacleInElf(file, *program, library->header)) return obstacle;
  }
  // Only a binary can run without being readable, and its privileges show all the same.
  if (!program && eaccess(file.c_str(), R_OK) == 0) return std::nullopt;
  const char* cause = CauseOfSecureExecution(file);
  if (cause == nullptr) return std::nullopt;
  return Obstacle{cause,
                  "run a plain copy of it, or take the privilege first, as in `sudo verbsctl run`"};
}

// In the bundle, verbsd and verbsctl are static launchers, and have no need of the shim.
bool IsOwnProgram(const fs::path& file) {
  try {
    const fs::path daemon = FindDaemon();
    return fs::equivalent(file, daemon) || fs::equivalent(file, daemon.parent_path() / "verbsctl");
  } catch (const std::runtime_error&) {
    return false;  // A client's installation need not have the daemon.
  }
}

}  // namespace

void WarnIfShimCannotReach(const std::string& name, const fs::path& shim) {
  const fs::path program = FindProgram(name);
  fs::path file = program;
  for (int depth = 0;; ++depth) {
    if (depth > kMaxScriptDepth || !IsExecutableFile(file)) return;
    const std::optional<fs::path> interpreter = InterpreterOf(file);
    if (!interpreter) break;
    file = *interpreter;
  }
  const std::optional<Obstacle> obstacle = FindObstacle(file, shim);
  if (!obstacle || IsOwnProgram(file)) return;
  const std::string subject =
      file == program ? "it" : "its interpreter " + absl::CHexEscape(file.string());
  std::cerr << absl::StrCat("verbsctl: the shim cannot reach ", absl::CHexEscape(program.string()),
                            ", since ", subject, " ", obstacle->cause, ": ", obstacle->remedy,
                            "\n");
}

}  // namespace verbsd::verbsctl

#include <fstream>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <gmock/gmock.h>

#include "config/load.h"
#include "config/values.h"

namespace verbsd::config {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;
using Words = std::vector<std::string_view>;

constexpr const char* kExample = VERBSD_CAPTURES "/../../config/verbsd.toml";
constexpr const char* kDevice = "[[device]]\nnetdev = \"eth0\"\n";

Settings Parse(const Words& words) { return ParseCommandLine(words, "/no/such/file").settings; }
Settings File(const std::string& text) { return ParseFile("f.toml", text); }

std::string ErrorFrom(auto parse, const auto& input) {
  try {
    parse(input);
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

std::vector<std::string> Names(const Settings& settings) {
  std::vector<std::string> names;
  names.reserve(settings.devices.size());
  for (const DeviceSettings& device : settings.devices) names.push_back(device.name);
  return names;
}

std::string Example() {
  std::ifstream file(kExample);
  return {std::istreambuf_iterator<char>(file), {}};
}

TEST(CommandLine, TakesBothSpellingsOfAValueInAnyOrder) {
  const Settings settings = Parse({"--link=none", "--netdev", "a", "--netdev=b", "--poll", "Busy",
                                   "--workers=2", "--iwarp-timeout-ms=5", "--iwarp-crc", "off"});
  EXPECT_THAT(Names(settings), ElementsAre("roce_a", "iwarp_a", "roce_b", "iwarp_b"));
  EXPECT_EQ(settings.devices[3].transport, Transport::kIwarp);
  EXPECT_EQ(settings.devices[2].link, LinkKind::kNone);
  EXPECT_EQ(settings.poll_context, PollContext::kBusy);
  EXPECT_EQ(settings.workers, 2);
  EXPECT_EQ(settings.iwarp.timeout, 5ms);
  EXPECT_FALSE(settings.iwarp.crc);
}

TEST(CommandLine, AMistakeIsNamed) {
  const auto error = [](const Words& words) { return ErrorFrom(Parse, words); };
  EXPECT_THAT(error({}), AllOf(HasSubstr("--netdev"), HasSubstr("/no/such/file")));
  EXPECT_THAT(error({"--netdev"}), HasSubstr("--netdev: 1 required IF missing"));
  EXPECT_THAT(error({"--netdev=a", "--netdev=a"}), HasSubstr("twice"));
  EXPECT_THAT(error({"--netdev=a", "--link=xdp"}), HasSubstr("nearest is 'af_xdp'"));
  EXPECT_THAT(error({"--netdev=a", "--link=dpdk"}), HasSubstr("needs a port"));
  EXPECT_THAT(error({"--netdev=a", "--workers=0"}), HasSubstr("from 1"));
  EXPECT_THAT(error({"--netdev=a", "--metric=1"}), HasSubstr("nearest is --metrics"));
  EXPECT_THAT(error({"--netdev=a", "--name=../x"}), HasSubstr("such as rxe0"));
  EXPECT_THAT(error({"--netdev=a", "--name=iwarp_a"}), HasSubstr("name of another"));
  EXPECT_THAT(error({"--netdev=a", "--name=roce_b=x"}), HasSubstr("nearest is roce_a"));
  EXPECT_THAT(error({"--netdev=a", "--set=limits.overall.qp=1"}), HasSubstr("'qps'"));
  EXPECT_THAT(error({"--config=/"}), HasSubstr("/: Is a directory"));
  EXPECT_THAT(error({"--config=/dev/null"}), HasSubstr("no [[device]]"));
  EXPECT_THAT(error({"--config=/dev/zero"}), HasSubstr("too large"));
}

TEST(CommandLine, FlagsOverrideTheFile) {
  const Settings settings = Parse({"--log-level=debug", "--config", kExample, "--name=iwarp_a=siw0",
                                   "--name=rxe0", "--netdev=a"});
  EXPECT_EQ(settings.log_level, LOG_DEBUG);
  EXPECT_EQ(settings.metrics.listen, "127.0.0.1:9791");
  EXPECT_THAT(Names(settings), ElementsAre("rxe0", "siw0"));
}

TEST(CommandLine, RepeatedFlagsApplyInOrder) {
  const Settings settings =
      Parse({"--netdev=a", "--dpdk-port=p,x=[1]", "--netdev=b", "--link=none", "--workers=2",
             "--set=workers.count=3", "--set=iwarp.crc=off", "--iwarp-crc=on", "--name=x",
             "--name=x=y", "--adaptive-moderation", "--poll=busy", "--poll=interrupt"});
  EXPECT_THAT(Names(settings), ElementsAre("y", "iwarp_a", "roce_b", "iwarp_b"));
  EXPECT_EQ(settings.devices[1].dpdk_port, "p,x=[1]");
  EXPECT_EQ(settings.devices[1].link, LinkKind::kDpdk);
  EXPECT_EQ(settings.devices[2].link, LinkKind::kNone);
  EXPECT_EQ(settings.workers, 3);
  EXPECT_TRUE(settings.iwarp.crc);
  EXPECT_TRUE(settings.adaptive_moderation);
  EXPECT_EQ(settings.poll_context, PollContext::kInterrupt);
  EXPECT_EQ(Parse({"--check-config", kExample, "--config=/no/such/file"}).file, kExample);
}

TEST(CommandLine, TheDefaultFileIsReadOnlyWithoutNetdev) {
  EXPECT_EQ(ParseCommandLine({}, kExample).settings.file, kExample);
  EXPECT_EQ(ParseCommandLine(Words{"--netdev=a"}, kExample).settings.file, "");
}

TEST(ConfigFile, DescribesDevices) {
  const Settings settings = File(R"(
    [[device]]
    netdev = "eth0"
    name = "mlx5_0"
    link = "AF-XDP"
    [[device]]
    port = "0000:3b:00.0"
    transport = "iWARP")");
  EXPECT_THAT(Names(settings), ElementsAre("mlx5_0", "iwarp_eth0", "iwarp_dpdk0"));
  EXPECT_EQ(settings.devices[1].link, LinkKind::kAfXdp);
  EXPECT_EQ(settings.devices[2].link, LinkKind::kDpdk);
  EXPECT_EQ(Describe(File(Describe(settings))), Describe(settings));
}

TEST(ConfigFile, TheExampleShowsEveryKeyWithItsDefault) {
  std::string uncommented = Example();
  for (size_t at = 0; (at = uncommented.find("\n#", at)) != uncommented.npos; ++at) {
    if (std::islower(uncommented[at + 2])) uncommented.erase(at + 1, 1);
  }
  EXPECT_EQ(Describe(File(uncommented)), Describe(Parse({"--netdev=lo", "--metrics=9791"})));
  Settings any;
  for (const Option& option : OptionsOf(any)) {
    EXPECT_THAT(uncommented, HasSubstr("\n" + option.key.substr(option.key.rfind('.') + 1) + " ="));
  }
}

TEST(ConfigFile, IsTheSameHoweverAnEditorSavesIt) {
  const std::string text = Example();
  const auto with = [&](const char* from, const char* to) {
    return absl::StrReplaceAll(text, {{from, to}});
  };
  for (const std::string& saved :
       {"\xef\xbb\xbf" + text, with("\n", "\r\n"), with("\n", "\r"), with("\n", " \t\n"),
        with("\n", "\n\t"), with(" = ", "="), with("\"", "'"), with("\"info\"", "\"INFO\""),
        with("[[device]]", "[device]"), text.substr(0, text.size() - 1)}) {
    EXPECT_EQ(Describe(File(saved)), Describe(File(text)));
  }
}

TEST(ConfigFile, AMistakeIsNamedWithItsLineAndWhatWasMeant) {
  const auto cases = std::to_array<std::array<const char*, 3>>({
      {"[logging]\nlevle = \"info\"", "4", "nearest is 'level' in [logging]"},
      {"[logging]\nLevel = \"info\"", "4", "nearest is 'level'"},
      {"[logging]\nlevel = \"warn\"", "4", "nearest is 'warning'"},
      {"[logging]\nlevel = info", "4", "go in quotes"},
      {"[logging]\nlevel = \u201cinfo\u201d", "4", "straight quotes"},
      {"[logging]\nlevel\u00a0= \"info\"", "4", "invisible character"},
      {"[logging]\nlevel: \"info\"", "4", "key = value"},
      {"[logging]\nlevel = \"info\"\nlevel = \"debug\"", "5", "redefine"},
      {"; a remark", "3", "starts with #"},
      {"# caf\xe9 au lait", "3", "save the file as UTF-8"},
      {"[loging]", "3", "nearest is [logging]"},
      {"[[devices]]\nnetdev = \"a\"", "3", "nearest is [[device]]"},
      {"[metrics]\nlevel = \"info\"", "4", "'level' in [logging]"},
      {"level = \"info\"", "3", "'level' in [logging]"},
      {"[workers]\nnetdev = \"a\"", "4", "belongs in a [[device]]"},
      {"[workers]\ncount = 99", "4", "from 1 to 32"},
      {"[limits]\nqps = 5", "4", "'qps' in [limits."},
      {"[limits.overall]\nqps = 1.000", "4", "a whole number"},
      {"[limits.overall]\nqps = -1", "4", "from 0 up"},
      {"[limits.overall]\nring_memory = \"1.000 MB\"", "4", "a size such as"},
      {"[limits.overall]\nring_memory = \"1,5 GB\"", "4", "a size such as"},
      {"[iwarp]\ntimeout = 30", "4", "with its unit"},
      {"[metrics]\nlisten = \"example.org:80\"", "4", "IPV4:PORT"},
      {"trasport = \"roce\"", "3", "nearest is 'transport'"},
      {"link = \"dpdk\"", "1", "needs a port"},
      {"[[device]]\nnetdev = \"eth0\"", "3", "twice"},
      {"[[device]]\nname = \"rxe0\"", "3", "needs a netdev"},
      {"[[device]]\nnetdev = \"a,b\"", "4", "one interface"},
  });
  for (const auto& [text, line, advice] : cases) {
    EXPECT_THAT(ErrorFrom(File, absl::StrCat(kDevice, text)),
                AllOf(StartsWith(absl::StrCat("f.toml:", line, ": ")), HasSubstr(advice)));
  }
  EXPECT_THAT(ErrorFrom(File, std::string("\xff\xfe#\0", 4)), HasSubstr("UTF-16"));
}

TEST(ConfigFile, AnAbsurdOneIsRefusedBeforeItCostsTimeOrStack) {
  const auto repeat = [](const char* text, size_t count) {
    return absl::StrJoin(std::vector<std::string>(count, text), "");
  };
  const std::string parts = repeat(".a", 100000), word = repeat("w", 500000);
  const auto cases = std::to_array<std::array<std::string, 2>>({
      {"a" + parts + " = 1", ":1: too many sections or dotted keys"},
      {"[a" + parts + "]", "too many sections"},
      {"'#'" + parts + " = 1", "too many sections"},
      {"a = {b = '''\n#''', c" + parts + " = 1}", ":2: too many sections"},
      {repeat(("a" + repeat(".a", 1000) + " = [\n{").c_str(), 100), "too many sections"},
      {"a" + repeat(".a", 8000) + " = 1", "unknown section 'a'"},
      {"a = " + repeat("[", 1000), "nested"},
      {word + " = 1", "the key is longer than 1024 bytes"},
      {kDevice + word + " = 1", ":3: the key is longer"},
      {"logging.level = '" + word + "'", "the value of logging.level is longer"},
      {repeat(kDevice, 1025), ":2049: a file may have 1024 of [[device]]"},
  });
  for (const auto& [text, message] : cases) EXPECT_THAT(ErrorFrom(File, text), HasSubstr(message));
  EXPECT_EQ(ErrorFrom(File, "#" + parts + "\nlogging.level = 'info' #" + parts), "");
}

TEST(ConfigValues, TakeUnitsAndShortForms) {
  EXPECT_EQ(ParseSize("4096"), 4096);
  EXPECT_EQ(ParseSize("1.5 GiB"), 3 << 29);
  EXPECT_EQ(ParseSize("64m"), 64 << 20);
  EXPECT_EQ(ParseSize("2kB"), 2000);
  EXPECT_THROW(ParseSize("99999999999TiB"), BadValue);
  EXPECT_EQ(ParseTime("1.5 S", 0ms), 1500ms);
  EXPECT_EQ(ParseTime("2min", 0ms), 2min);
  EXPECT_EQ(ParseEndpoint(":80"), "127.0.0.1:80");
  EXPECT_THROW(ParseEndpoint("[::1]:80"), BadValue);
  EXPECT_EQ(ParseEndpoint("OFF"), "");
}

TEST(ConfigReload, TakesTheLogLevelAndLimitsAndNamesTheRest) {
  Settings running = Parse({"--netdev=a"});
  EXPECT_THAT(Reload(running, Parse({"--netdev=b", "--workers=2", "--log-level=error",
                                     "--set=limits.overall.clients=unlimited"})),
              ElementsAre("[[device]]", "workers.count"));
  EXPECT_EQ(running.log_level, LOG_ERR);
  EXPECT_EQ(running.limits.overall[0], kUnlimited);
  EXPECT_EQ(running.workers, 1);
}

}  // namespace
}  // namespace verbsd::config

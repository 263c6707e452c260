"""Byte arrays and strings as people paste them."""

import pytest

from gpustream import dump_config, parse_config
from refusals import Refusal

GROWTH = "32022001"
TENTH = "320b099a9999999999b93f20013801"
CARD_0 = "320520012a0130"
NO_GPU = "0a070a034750551000"

# fmt: off
READABLE = [
    # C and C++
    ("static const unsigned char kConfig[] = {0X32, 0X02, 0X20, 0X01};", GROWTH),
    ("const uint8_t c[] = {0x32u, 0x02U, 0b00100000, 1,};", GROWTH),
    ("char c[] = {062, 002, 040, 001};", GROWTH),
    (r"char c[] = {'2', '\x05', ' ', '\001', '*', 1, '0'};", CARD_0),
    (r"char c[] = {'\n', 7, '\n', 3, 'G', 'P', 'U', 0x10, '\0'};", NO_GPU),
    ("std::array<uint8_t, 4> c{{0x32, 0x02, 0x20, 0x01}};", GROWTH),
    ("std::array<std::byte, 2> c{std::byte{0x38}, std::byte{1}};", "3801"),
    ("char c[] = {static_cast<char>(0x38), (unsigned char) 1};", "3801"),
    ("auto c = std::to_array<uint8_t>({50, 2, 32, 1});", GROWTH),
    ("std::vector<uint8_t> c = {50, 2, /* {1, 2} */ 32, 1};  // was {0x38, 1}", GROWTH),
    ("/* it's gpu_options { allow_growth: true }\n */\nuint8_t c[] = {50, 2, 32, 1};", GROWTH),
    ("// allow_soft_placement: true\nuint8_t c[] = {50, 2, 32, 1};", GROWTH),
    ("#define CONFIG {0x32, 0x02, \\\n 0x20, 0x01}", GROWTH),
    ('#define CONFIG "\\x32\\x02\\x20\\x01"', GROWTH),
    ("unsigned char c_pb[] = {\n  0x32, 0x02, 0x20, 0x01\n};\nunsigned int c_pb_len = 4;", GROWTH),
    ("uint8_t c[16] = {0x32, 2, 0x20, 1};\nTF_SetConfig(o, c, 4, s);", GROWTH),
    ("uint8_t c[] = {0x32, 2, 0x20, 1, 0};\nTF_SetConfig(o, c, 4, s);", GROWTH),
    ("uint8_t c[4] =\n{\n0x32, 2, 0x20, 1\n};\nTF_SetConfig(o, c, sizeof(c), s);", GROWTH),
    ("uint8_t c[] = {0x38, 1};\nTF_SetConfig(o, c, sizeof(c) / sizeof(c[0]), s);", "3801"),
    ("#include <tensorflow/c/c_api.h>\nint main(int argc, char* argv[]) {\n"
     '  const char* tags[] = {"serve"};\n  int64_t dims[] = {16, 1};\n'
     "  uint8_t pixels[] = {0x10, 0x20, 0x30};\n  uint8_t blob[] = {0x32, 2, 0x20, 1};\n"
     "  TF_SetConfig(options, (void *)blob, 4, status);\n"
     '  if (TF_GetCode(status) != TF_OK) { printf("failed\\n"); }\n  return 0;\n}', GROWTH),
    ("std::vector<std::uint8_t> v{0x38, 1};\nTF_SetConfig(o, v.data(), v.size(), s);", "3801"),
    ("TF_SetConfig(o, (uint8_t[]){0x32, 2, 0x20, 1}, 4, s);", GROWTH),
    (r'const char c[] = "\x32\x05\x20\x01" "\x2a\x01" "0";', CARD_0),
    (r'const char c[] = "2\002 \001"; TF_SetConfig(o, c, sizeof(c) - 1, s);', GROWTH),
    (r'const char* c = "\x32\x2\x20\x1"; TF_SetConfig(o, c, strlen(c), s);', GROWTH),
    (r'char c[5] = "\x32\x02\x20\x01"; TF_SetConfig(o, c, 4, s);', GROWTH),
    (r'std::string c("\n\7\n\3GPU\x10\0", 9); TF_SetConfig(o, c.data(), c.size(), s);', NO_GPU),
    ('TextFormat::ParseFromString("allow_soft_placement: true", &config);', "3801"),
    ('auto c = ParseTextProtoOrDie(R"pb(\n  gpu_options { visible_device_list: "0" }\n)pb");',
     "32032a0130"),
    ('auto t = R"(a "quote {\n)";\n#ifdef GPU\nuint8_t config[] = {0x38, 1};\n#endif', "3801"),
    # C#
    ("private static readonly byte[] Config = { 0x32, 0x02, 0x20, 0x01 };", GROWTH),
    ("var c = new byte[4] { 50, 2, 32, 1 };", GROWTH),
    ("ReadOnlySpan<byte> c = [0x32, 0x02, 0x20, 0x01];", GROWTH),
    ("var c = new List<byte> { 0x38, 0x01 }.ToArray();", "3801"),
    ('var c = Convert.FromBase64String("MgIgAQ==");', GROWTH),
    ('byte[] c = Convert.FromHexString("32022001");', GROWTH),
    ("unsafe { fixed (void* p = &c[0]) { } }\nbyte[] config = { 0x38, 0x01 };", "3801"),
    # Go
    ("opts := &tf.SessionOptions{Config: []byte{0x32, 0x2, 0x20, 0x1}}", GROWTH),
    ("c := [...]uint8{50, 2, 32, 1}", GROWTH),
    ("c := [4]byte{\n\t0x32, 0x02, // gpu_options\n\t0x20, 0x01,\n}", GROWTH),
    (r'c := []byte("2\x05 \x01*\x010")', CARD_0),
    ('c := "\\x32\\x02" +\n\t"\\x20\\x01"', GROWTH),
    ('package main\nimport "encoding/hex"\nvar c, _ = hex.DecodeString("32022001")', GROWTH),
    ("c, err := base64.StdEncoding.DecodeString(`MgIgAQ==`)", GROWTH),
    ("prototext.Unmarshal([]byte(`\ngpu_options { allow_growth: true }\n`), c)", GROWTH),
    ("c := []byte{0x38, 1}[:]", "3801"),
    ("[50 2 32 1]", GROWTH),
    # Java, Kotlin and Scala
    ("byte c[] = {50, 11, 9, -102, -103, -103, -103, -103, -103, -71, 63, 32, 1, 56, 1};", TENTH),
    ("static final byte[] C = {0x32, 0x0b, 9, (byte) 0x9a, (byte)0x99, (byte) 153, -0x67,\n"
     "  (byte) -103, (byte) (0x99), (byte) 0xb9, 0x3f, 0x20, 1, 0x38, 1};", TENTH),
    ("new Session(graph, new byte[]{50, 2, 32, 1});", GROWTH),
    ("val c = byteArrayOf(0x10, 0x80.toByte(), 1)", "108001"),
    ("val c: Array[Byte] = Array(0x10, 0x80.toByte, 1)", "108001"),
    (r'byte[] c = "\020\200\u0001".getBytes(StandardCharsets.ISO_8859_1);', "108001"),
    (r'byte[] c = "2\002 \001".getBytes("UTF-8");', GROWTH),
    ('byte[] c = Base64.getDecoder().decode("MgIgAQ==");', GROWTH),
    ("[50, 11, 9, -102, -103, -103, -103, -103, -103, -71, 63, 32, 1, 56, 1]", TENTH),
    # Rust
    ("const CONFIG: [u8; 4] = [0x32, 0x02, 0x20, 0x01];", GROWTH),
    ("#[rustfmt::skip]\nstatic C: &'static [u8] = &[50u8, 2_u8, 0x20_u8, 0b0000_0001];", GROWTH),
    ("let c: Vec<u8> = vec![0x32, 5, 32, 1, 42, 1, b'0'];", CARD_0),
    ("let c = [16, 010];", "100a"),
    (r'opts.set_config(b"2\x05 \x01*\x010")?;', CARD_0),
    ('let c = b"\\x32\\x02\\\n    \\x20\\x01";', GROWTH),
    ("fn main() {\n  let shape = [16, 1];\n  let c = [56, 1];\n  o.set_config(&c)?;\n}", "3801"),
    ('text_format::parse(r#"gpu_options { visible_device_list: "0" }"#)', "32032a0130"),
    ('opts.set_config(&b"8\\x01"[..])?;', "3801"),
    # Python
    (r"b'2\x05 \x01*\x010'", CARD_0),
    (r"'2\x0b\t\x9a\x99\x99\x99\x99\x99\xb9? \x018\x01'", TENTH),
    (r"bytearray(b'2\x02 \x01')", GROWTH),
    ('CONFIG: bytes = (\n    b"\\x32\\x02"  # it\'s gpu_options\n    b"\\x20\\x01"\n)', GROWTH),
    ('"""The config."""\nconfig = bytes([50, 2, 32, 1])', GROWTH),
    ("config = bytes((0x32, 2, 0x20, 1))", GROWTH),
    ('config = bytes.fromhex("32 02 20 01")', GROWTH),
    ('import base64\nconfig = base64.b64decode(b"MgIgAQ==")', GROWTH),
    ("b'MgIgAQ=='", GROWTH),
    ("b'32022001'", GROWTH),
    ("b'(2'", "2832"),
    ("b''", ""),
    ('["0x32", "0x2", "0x20", "0x1"]', GROWTH),
    ("array([50,  2, 32,  1], dtype=uint8)", GROWTH),
    ('text_format.Parse("""\ngpu_options { allow_growth: true }\n""", c)', GROWTH),
    ("2024-05-01 12:00:03 INFO the user's config is b'2\\x02 \\x01'", GROWTH),
    ("c = bytes([\n    # if soft:\n    56, 1,\n])", "3801"),
    # With no declaration
    ('Buffer.from("MgIgAQ==", "base64")', GROWTH),
    ("`uint8_t c[] = {0x38, 1};`", "3801"),
    ("{0x32, 0x02, 0x20, 0x01}", GROWTH),
    ("0x32, 0x2, 0x20, 1", GROWTH),
    ("0x10, 0x01,  // one thread\n0x28, 0x01,", "10012801"),
    ("50, 2, 32, 1", GROWTH),
    ("50 2 32 1", GROWTH),
    ("[16, 10]", "100a"),
    (r'"\x32\x2\x20\x1"', GROWTH),
    (r'"2\002 \001"', GROWTH),
    ("```cpp\nuint8_t c[] = {0x32, 0x02,\u00a00x20, 0x01};\n```", GROWTH),
    ("c = [\u20180x38\u2019, \u20180x1\u2019]", "3801"),
]

BROKEN = [
    ("uint8_t c[] = {\n#ifdef SOFT\n0x38, 1,\n#endif\n0x40, 1};",
     Refusal("bytes-conditional", 2, says="the bytes depend on #ifdef SOFT")),
    ('char c[] = "\\x38\\x01"\n#if LOG\n"\\x40\\x01"\n#endif\n;',
     Refusal("bytes-conditional", says="depend on #if LOG")),
    ('uint8_t c[] = {0x38, 1,\n#include "more.inc"\n};',
     Refusal("bytes-conditional", says="depend on #include")),
    ("let c = [0x38, 1,\n#[cfg(log)] 0x40,\n#[cfg(log)] 1,\n];",
     Refusal("bytes-conditional", says="depend on #[cfg")),
    ("c = bytes([56, 1, 64, 1])[:2]", Refusal("bytes-sliced")),
    ('o.set_config(&b"8\\x01@\\x01"[2..])', Refusal("bytes-sliced")),
    ('auto c = ParseTextProtoOrDie(R"pb(allow_soft_placement: true', Refusal("string-open")),
    ("uint8_t c[] = {0x10, n};",
     Refusal("not-a-byte", says="item 1 (counting from 0), n, is not a constant byte")),
    ("uint8_t c[] = {0x10, n, 0x28, m};",
     Refusal("not-a-byte", says="item 1 (counting from 0), n, is not")),
    ("byte[] c = {16, (byte) threads};",
     Refusal("not-a-byte", says="item 1 (counting from 0), (byte) threads, is not")),
    ("uint8_t c[] = {0x10, 2 + 2, 0x28, 1};",
     Refusal("not-a-byte", says="2 + 2, is not a constant byte")),
    ("uint8_t c[] = {0x32, 2,\n 0x20 0x01};", Refusal("not-a-byte", 2, says="item 2")),
    ("uint8_t c[] = {0x32, 2,, 0x20, 1};",
     Refusal("not-a-byte", says="item 2 (counting from 0), empty")),
    ("uint8_t c[] = {0x32, 2, 0x20, 1, ...};",
     Refusal("not-a-byte", says="item 4 (counting from 0), ..., is not")),
    ("uint8_t c[] = {0x32, 9, 9, 0.5};", Refusal("not-a-byte", says="0.5, is not a constant byte")),
    ("uint8_t c[] = {0x10, 300};", Refusal("not-a-byte", says="300, does not fit in a byte")),
    ("byte[] c = {16, -200};", Refusal("not-a-byte", says="-200, does not fit in a byte")),
    ("c = [16, 1, 40, __import__('os').getpid()]",
     Refusal("not-a-byte", says="is not a constant byte")),
    ("uint8_t c[] = {0x32, 2, 0x20", Refusal("array-open")),
    ("c = b'2\\x02 ", Refusal("string-open")),
    ("uint8_t c[2] = {0x32, 2, 0x20, 1};",
     Refusal("size-too-small", says="declared size 2 but 4 bytes are listed")),
    ("std::array<uint8_t, 6> c = {0x32, 2, 0x20, 1};",
     Refusal("size-too-large", says="declared size 6 but only 4")),
    ("c := [8]byte{50, 2, 32, 1}", Refusal("size-too-large", says="declared size 8 but only 4")),
    ("let c: [u8; 5] = [50, 2, 32, 1];",
     Refusal("size-too-large", says="declared size 5 but only 4")),
    ("#define N 6\nuint8_t config[N] = {0x32, 2, 0x20, 1};",
     Refusal("size-too-large", says="declared size 6 but only 4")),
    ("uint8_t c[0x10] = {0x32, 2, 0x20, 1};",
     Refusal("size-too-large", says="declared size 16 but only 4")),
    ("uint8_t c[] = {0x38, 1, 0x40, 1};\nTF_SetConfig(o, c, 2, s);",
     Refusal("wrong-length", says="length passed is 2")),
    ("uint8_t c[] = {0x38, 1};\nTF_SetConfig(o, c, 7, s);",
     Refusal("wrong-length", says="length passed is 7")),
    ("uint8_t c[] = {0x38, 1};\nsize_t n = 3;\nTF_SetConfig(o, c, n, s);",
     Refusal("wrong-length", says="length passed is 3")),
    (r'char c[] = "8\1"; TF_SetConfig(o, c, sizeof c, s);',
     Refusal("wrong-length", says="sizeof counts the zero")),
    (r'const char* c = "8\1"; TF_SetConfig(o, c, sizeof(c), s);', Refusal("size-of-pointer")),
    (r'char c[] = "\x10\0(\1"; TF_SetConfig(o, c, strlen(c), s);',
     Refusal("wrong-length", says="ends at the zero at offset 1")),
    (r'std::string c = "\x10\0"; TF_SetConfig(o, c.data(), c.size(), s);',
     Refusal("wrong-length", says="ends at the zero")),
    (r'char c[] = "2\x05 \x01*\x010";',
     Refusal("length-overruns", says="\\x010 is a single escape")),
    (r'char c[] = "\n\x07\n\x03CPU\x10\x01";',
     Refusal("length-overruns", says="\\x03C is a single escape")),
    (r'char c[] = "\x12\x02\x20BFC";', Refusal("escape-not-a-byte", says="\\x20BFC is not a byte")),
    (r'byte[] c = "\020\200\001".getBytes();', Refusal("wrong-charset")),
    ("{16, 010}", Refusal("two-readings")),
    ("uint8_t cfg[] = {0x10, 0};\ncfg[1] = threads;",
     Refusal("bytes-changed", 2, says="cfg is changed when the program runs")),
    ("uint8_t cfg[] = {0x32, 9, 9, 0,0,0,0,0,0,0,0};\nmemcpy(cfg + 3, &f, 8);",
     Refusal("bytes-changed", 2, says="cfg is changed")),
    ("std::vector<uint8_t> cfg{0x38, 1};\ncfg.push_back(0x40);",
     Refusal("bytes-changed", says="cfg is changed")),
    ("std::vector<uint8_t> c{0x38, 1};\nc.push_back(0x40);", Refusal("no-field-named")),
    (r'c = b"\x38\x01" + more', Refusal("bytes-joined")),
    ("uint8_t a[] = {0x38, 1};\nuint8_t b[] = {0x40, 1};",
     Refusal("several-configs", 1, other_lines=(2,))),
    ("a = b'8\\x01'\nb = b'@\\x01'", Refusal("several-configs")),
    ("a = b'8\\x01'\nb'@\\x01'", Refusal("strings-apart", 2)),
    ('TF_SetConfig(o, "32022001", 8, s);', Refusal("digits-for-bytes", says="holds hex")),
    ('Config: []byte("gpu_options { allow_growth: true }")',
     Refusal("text-for-bytes", says="serialized bytes (32 02 20 01)")),
    ('b := "b"\no := Options{\n  Config: []byte(`allow_soft_placement: true`),\n}',
     Refusal("text-for-bytes")),
    ('opts.set_config(b"allow_soft_placement: true")', Refusal("text-for-bytes")),
    ('TF_SetConfig(o, R"(allow_soft_placement: true)", 26, s);', Refusal("text-for-bytes")),
    ('char c[] = "alow_soft_placement: true";', Refusal("text-for-bytes")),
    ("c = ConfigProto.newBuilder().setAllowSoftPlacement(true);", Refusal("built-by-code")),
    ("int main() { return 0; }", Refusal("no-config")),
    ("step 1 done, shape=[16, 1]", Refusal("no-config")),
]
# fmt: on


@pytest.mark.parametrize(("source", "expected"), READABLE)
def test_reads(source, expected):
    assert dump_config(parse_config(source), "hex") == expected


@pytest.mark.parametrize(("source", "refusal"), BROKEN)
def test_names_the_cause(source, refusal):
    refusal.check(source)


@pytest.mark.parametrize(("language", "expected"), [("c", "1008"), ("rust", "100a")])
def test_naming_the_language_settles_two_readings(language, expected):
    assert dump_config(parse_config("{16, 010}", form=language), "hex") == expected

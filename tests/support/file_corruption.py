"""Ways to corrupt a file in the cache directory."""


def zero_middle_third(path):
    content = path.read_bytes()
    third_length = len(content) // 3
    path.write_bytes(content[:third_length] + bytes(third_length) + content[2 * third_length :])


def replace_with_directory(path):
    path.unlink()
    path.mkdir()


FILE_CORRUPTIONS = {
    "empty": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "garbage": lambda path: path.write_bytes(b"\xffnonsense" * 20),
    "zeroed": zero_middle_third,
    "directory": replace_with_directory,
}

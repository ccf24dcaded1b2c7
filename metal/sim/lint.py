"""Rules of the Metal Shading Language that no C++ compiler enforces."""

import re
from collections.abc import Iterator

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_DIRECTIVE = re.compile(r"^\s*#(?:.*\\\n)*.*", re.MULTILINE)
_SPACES = "device|constant|threadgroup|thread"

_BANNED = {
    "Metal has no such type": r"\b(double|long\s+long)\b",
    "Metal has no C++ standard library": r"\bstd::|#\s*include\s*<(?!metal_|MetalPerf)[^>]*>",
    "lambdas need macOS 15": r"[=(,]\s*\[[^\[\]]*\]\s*[({]",
    "Metal lacks this keyword": (
        r"\b(goto|new|delete|try|catch|throw|typeid|dynamic_cast|virtual|thread_local|register)\b"
    ),
    "no function may be named main": r"\bmain\s*\(",
    "Metal has no derived classes": r"(?<!enum )\b(struct|class)\s+\w+\s*:(?!:)",
    "Metal is C++17": r"\b(concept|requires|consteval|constinit|co_await|char8_t)\b|<=>",
    "the name is reserved": (
        r"(?<!\[\[)\b(kernel|vertex|fragment)\b|\b(auto|bool|float|u?int|u?short)\s+half\b"
    ),
    "a pointer or reference needs an address space": (
        rf"[;{{}}(,]\s*(const\s+)?(?!(auto|return|case|{_SPACES})\b)[A-Za-z_][\w:]*(<[^<>()]*>)?"
        r"([*&]\s+|\s+[*&])\w+\s*[=,;)]"
    ),
    "a threadgroup variable takes no initialiser": (
        r"\bthreadgroup\s+[\w:<>]+\s+\w+\s*(\[[^\]]*\]\s*)*[={]"
    ),
    "decltype of a local needs metal::remove_addrspace_t on macOS 27": (
        r"get_destination_cooperative_tensor\s*<\s*(\S+,\s*)?decltype"
    ),
}
_NOT_A_VARIABLE = re.compile(r"(using|typedef|template|struct|class|enum|static_assert)\b|$")
_SHARED = re.compile(r"threadgroup\s[^*&(]*$")


def lint(source: str) -> list[str]:
    """A message for each broken rule."""
    problems = [] if source.isascii() else ["the source is not ASCII"]
    code = _COMMENT.sub(" ", source)
    for rule, pattern in _BANNED.items():
        problems += [f"{rule}: {_line_of(found)}" for found in re.finditer(pattern, code)]
    problems += _scope_problems(_DIRECTIVE.sub("", code))
    return list(dict.fromkeys(problems))


def _line_of(found: re.Match[str]) -> str:
    """The line in which a match ends."""
    before, after = found.string[: found.end()], found.string[found.end() :]
    return (before.rpartition("\n")[2] + after.partition("\n")[0]).strip()


def _scope_problems(code: str) -> Iterator[str]:
    """Walks the braces, keeping the kind of each open scope."""
    scopes = ["namespace"]
    for found in re.finditer(r"([^;{}]*)([;{}])", code):
        text, end, here = " ".join(found[1].split()), found[2], scopes[-1]
        is_function = "(" in text.split("=")[0] or "operator" in text or "template" in text
        is_variable = not is_function and not _NOT_A_VARIABLE.match(text)
        if end == "}":
            scopes = scopes[:-1] or ["namespace"]
            continue
        if text.startswith("namespace"):
            scopes += ["namespace"] if end == "{" else []
            continue
        if here == "namespace" and is_variable and not re.search(r"\bconstant\b", text):
            yield f"a program-scope variable must be constant: {text}"
        if here != "kernel" and end == ";" and _SHARED.match(text):
            yield f"a threadgroup variable belongs in the kernel body: {text}"
        if end != "{":
            continue
        is_method = here == "class" and "(" in text and not re.search(r"\b(static|friend)\b", text)
        if is_method and not re.search(rf"\)\s*(const\s*)?({_SPACES})\b", text):
            yield f"a method needs a trailing address space on macOS 27: {text}"
        if here == "kernel" or "[[kernel]]" in text:
            scopes.append("kernel")
        elif "(" not in text and re.search(r"\b(struct|class)\s+\w+$", text):
            scopes.append("class")
        else:
            scopes.append("block")

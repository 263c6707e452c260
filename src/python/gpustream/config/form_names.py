"""The names of the forms, as --from and --to take them."""

WRAPPER_FORMS = ("serving", "server")
LANGUAGES = ("c", "go", "java", "rust", "csharp", "python")
READ_FORMS = ("text", "json", "binary", "hex", "base64", *LANGUAGES, *WRAPPER_FORMS, "log")
WRITE_FORMS = ("text", "json", "binary", "hex", "base64", *LANGUAGES, "serving")

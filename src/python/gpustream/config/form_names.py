"""The names of the forms, as --from and --to take them."""

WRAPPER_FORMS = ("serving", "server")
LANGUAGES = ("c", "go", "java", "rust", "csharp", "python")
# Files that hold configs among other things.
DOCUMENT_FORMS = ("manifest", "dockerfile", "shell", "triton", "markdown")
READ_FORMS = (
    *("text", "json", "binary", "hex", "base64"),
    *LANGUAGES,
    *WRAPPER_FORMS,
    *("log", "slices"),
    *DOCUMENT_FORMS,
)
WRITE_FORMS = ("text", "json", "binary", "hex", "base64", *LANGUAGES, "serving")
# These are written too, but say only which devices there are and little else of a config.
DEVICE_FORMS = ("slices", "tf2")

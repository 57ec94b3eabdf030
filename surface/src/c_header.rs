//! Describing the generated C header by what a compiler makes of it.

/// Returns each statement of a C header on one line, without its comments, its layout or the names of its parameters.
pub fn statements(header: &str) -> Vec<String> {
    let mut statements = Vec::new();
    let mut words = Vec::new();

    for line in header.lines() {
        let code = line.split("//").next().unwrap_or_default().trim();
        words.extend(code.split_whitespace());
        if code.starts_with('#') || code.ends_with([';', '{', '}']) {
            statements.push(without_parameter_names(&words.join(" ")));
            words.clear();
        }
    }
    statements
}

/// Turns `int f(const char *key, size_t len);` into `int f(const char *, size_t);`. No C program can depend on those names.
///
/// A declaration that has no such names is returned unchanged, and so is a preprocessor line.
pub fn without_parameter_names(declaration: &str) -> String {
    if declaration.starts_with('#') {
        return declaration.to_owned();
    }

    let mut result = String::new();
    for piece in declaration.split_inclusive([',', ')']) {
        let Some(text) = piece.strip_suffix([',', ')']) else {
            result.push_str(piece);
            continue;
        };

        // The last word is a name only if a type stands before it. In `(void)` and `, size_t)`, it is the type.
        let before_last_word = text.trim_end_matches(|letter: char| letter.is_alphanumeric() || letter == '_');
        let before_last_word = before_last_word.trim_end();
        let has_name = !before_last_word.is_empty() && !before_last_word.ends_with('(');

        result.push_str(if has_name { before_last_word } else { text });
        result.push_str(&piece[text.len()..]);
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_names_of_parameters_are_dropped() {
        let cases = [
            ("const char *version(void);", "const char *version(void);"),
            ("int f(uint64_t session, const struct s **out);", "int f(uint64_t, const struct s **);"),
            ("int f(size_t (*write)(void *context, size_t len), bool b);", "int f(size_t (*)(void *, size_t), bool);"),
            ("#define BOTH (A | B)", "#define BOTH (A | B)"),
        ];
        for (declaration, expected) in cases {
            assert_eq!(without_parameter_names(declaration), expected);
            assert_eq!(without_parameter_names(expected), expected);
        }
    }

    #[test]
    fn comments_and_line_breaks_make_no_difference() {
        let header = "// Closes it.\nint close(struct outbox *outbox,\n          uint64_t session); // Or fails.\n";
        assert_eq!(statements(header), ["int close(struct outbox *, uint64_t);"]);
    }
}

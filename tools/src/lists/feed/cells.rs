//! Splits a line of a table into its cells and its comment.

pub(super) const DELIMITERS: [char; 4] = [',', ';', '\t', '|'];

/// Follows the double quotes of a line. One opens only where a word starts, so `5" disk` has none.
#[derive(Default)]
struct Quotes {
    is_open: bool,
    is_in_word: bool,
}

impl Quotes {
    /// Takes the line's next character, and returns whether it is outside quotes.
    fn is_outside(&mut self, character: char) -> bool {
        if character == '"' && (self.is_open || !self.is_in_word) {
            self.is_open = !self.is_open;
            self.is_in_word = false;
            return false;
        }
        self.is_in_word = !character.is_whitespace() && !DELIMITERS.contains(&character);
        !self.is_open
    }
}

/// Splits a line at the first `#` that is not in quotes. Returns `None` if a quote before that is never closed.
pub(super) fn split_comment(line: &str) -> Option<(&str, &str)> {
    let mut quotes = Quotes::default();
    let parts = line.split_once(|character| quotes.is_outside(character) && character == '#');
    (!quotes.is_open).then(|| parts.unwrap_or((line, "")))
}

/// Splits a record at the delimiters that are not in quotes.
///
/// If the user has named columns, `is_table` is set. Then a record without delimiters is split at its spaces, and in a
/// record with tabs, those at its start are empty cells and no indentation.
pub(super) fn split_cells(record: &str, is_table: bool) -> Vec<&str> {
    let trimmed = record.trim_start();
    if is_table && !trimmed.contains(DELIMITERS) {
        return record.split_whitespace().collect();
    }
    let record = if is_table && trimmed.contains('\t') { record } else { trimmed };
    let mut quotes = Quotes::default();
    let cells = record.split(|character| quotes.is_outside(character) && DELIMITERS.contains(&character));
    cells.map(|cell| cell.trim().trim_matches(['"', '\'']).trim()).collect()
}

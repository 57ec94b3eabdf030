//! Finding the Rust files of the checkout.

use std::fs;
use std::path::PathBuf;

use net64_surface::checkout;
use walkdir::WalkDir;

/// A Rust file.
pub struct Source {
    /// The file's path within the folder that was searched.
    pub path: PathBuf,
    pub text: String,
}

/// Reads every Rust file beneath a folder of the checkout.
pub fn sources_in(folder: &str) -> Vec<Source> {
    let folder = checkout().join(folder);
    let mut sources = Vec::new();
    for entry in WalkDir::new(&folder) {
        let path = entry.unwrap().into_path();
        if path.extension().is_some_and(|extension| extension == "rs") {
            let text = fs::read_to_string(&path).unwrap();
            sources.push(Source { path: path.strip_prefix(&folder).unwrap().to_owned(), text });
        }
    }
    sources
}

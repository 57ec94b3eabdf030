//! Writes each target's examples into its corpus, beneath the folder that is named.

use std::path::PathBuf;
use std::{env, fs, io};

use net64_fuzz::{control, lanes, packets};

fn main() -> io::Result<()> {
    let Some(corpora) = env::args_os().nth(1).map(PathBuf::from) else {
        return Err(io::Error::other("name a folder"));
    };
    for (target, examples) in
        [("control", control::examples()), ("lanes", lanes::examples()), ("packets", packets::examples())]
    {
        fs::create_dir_all(corpora.join(target))?;
        for (number, example) in examples.iter().enumerate() {
            fs::write(corpora.join(target).join(format!("example-{number}")), example)?;
        }
    }
    Ok(())
}

//! Takes the mangled names out of an eBPF object, because they hold hashes of the build's paths.
//!
//! They are in DWARF, which the linker needs to derive BTF and no loader reads, and in the symbols of functions that are not
//! inlined.

use anyhow::Result;
use object::build::elf::{Builder, SectionData};
use object::elf::SHT_STRTAB;

pub fn without_mangled_names(object: &[u8]) -> Result<Vec<u8>> {
    let mut elf = Builder::read(object)?;
    for section in &mut elf.sections {
        section.delete = section.name.starts_with(b".debug_") || section.name.starts_with(b".rel.debug_");
    }
    for symbol in &mut elf.symbols {
        if let Ok(name) = rustc_demangle::try_demangle(&String::from_utf8_lossy(&symbol.name)) {
            symbol.name = format!("{name:#}").into_bytes().into();
        }
    }
    // LLVM keeps the names of sections with those of symbols, but the writer wants a table for each.
    let names = elf.sections.add();
    names.name = ".shstrtab".into();
    names.sh_type = SHT_STRTAB;
    names.data = SectionData::SectionString;

    let mut stripped = Vec::new();
    elf.write(&mut stripped)?;
    Ok(stripped)
}

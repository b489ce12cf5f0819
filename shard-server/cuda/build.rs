//! Makes the Rust side of kernels/params.cuh, so that the host and the kernels cannot disagree about a layout.

use std::{env, fs, path::Path};

const HEADER: &str = "kernels/params.cuh";

fn main() {
    println!("cargo::rerun-if-changed={HEADER}");
    let header = fs::read_to_string(HEADER).expect("the header is part of the crate");
    let lines = header.lines().map(|line| line.split("//").next().unwrap_or_default().trim());
    let rust: Vec<_> = lines.filter(|line| !line.is_empty() && !line.starts_with('#')).map(translate).collect();
    let out = env::var_os("OUT_DIR").expect("cargo sets it");
    fs::write(Path::new(&out).join("params.rs"), rust.join("\n")).expect("OUT_DIR is writable");
}

fn translate(line: &str) -> String {
    let words: Vec<_> = line.trim_end_matches(';').split_whitespace().filter(|word| *word != "const").collect();
    match words[..] {
        ["constexpr", "u32", name, "=", value] => format!("pub const {name}: u32 = {value};"),
        ["struct", name, "{"] => {
            // The rows of tables are copied as bytes, and `Pod` refuses any padding in them.
            let plain =
                if name.ends_with("Params") || ["Weights", "Target", "Completion", "Pairs", "Slots"].contains(&name) {
                    ""
                } else {
                    ", Debug, Default, PartialEq, Pod, Zeroable"
                };
            format!("#[repr(C)] #[derive(Clone, Copy{plain})] pub struct {name} {{")
        }
        ["}"] => "}".to_owned(),
        [kind, name] => match name.trim_end_matches(']').split_once('[') {
            Some((name, length)) => format!("    pub {name}: [{}; {length}],", rust_type(kind)),
            None => format!("    pub {name}: {},", rust_type(kind)),
        },
        _ => panic!("{HEADER} has a line that is not a constant, a field or the edge of a struct: {line}"),
    }
}

fn rust_type(kind: &str) -> String {
    match (kind, kind.strip_suffix('*')) {
        (_, Some(target)) => format!("Ptr<{}>", rust_type(target)),
        ("float", _) => "f32".to_owned(),
        ("half_t", _) => "Half".to_owned(),
        (same, _) => same.to_owned(),
    }
}

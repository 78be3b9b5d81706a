use std::fs;
use std::path::{Path, PathBuf};

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

fn files_under(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let found = paths.flat_map(|path| match path.is_dir() {
        true => files_under(&path, extension),
        false => Vec::from_iter(path.extension().is_some_and(|e| e == extension).then_some(path)),
    });
    found.collect()
}

#[test]
fn every_page_is_compiled_and_listed_in_the_readme() {
    let (compiled, readme) = (include_str!("../../src/manual.rs"), include_str!("../../README.md"));
    for page in files_under(&root().join("docs"), "md") {
        let name = format!("docs/{}", page.file_name().unwrap().display());
        assert!(compiled.contains(&name), "{name} is not in src/manual.rs");
        assert!(readme.contains(&name), "{name} is not in README.md");
    }
}

#[test]
fn every_test_that_the_guarantees_name_exists() {
    let sources = ["src", "tests"].map(|folder| files_under(&root().join(folder), "rs")).concat();
    let code: String = sources.iter().map(|path| fs::read_to_string(path).unwrap()).collect();
    let rows =
        include_str!("../../docs/guarantees.md").lines().filter(|line| line.starts_with('|'));
    let quoted = rows.flat_map(|row| row.split('`').skip(1).step_by(2));
    let names: Vec<_> = quoted.filter_map(|text| Some(text.rsplit_once("::")?.1)).collect();
    assert!(names.len() > 20);
    for name in names {
        assert!(code.contains(&format!("fn {name}(")), "no test is named {name}");
    }
}

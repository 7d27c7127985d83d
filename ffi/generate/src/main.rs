//! Writes `dunnage.h`, `dunnage.f90` and `raw.py` from libdunnage's source. A test fails if the committed ones differ.

mod fortran;
mod python;

use std::error::Error;
use std::path::{Path, PathBuf};

use cbindgen::ir::{Constant, Literal};
use cbindgen::{Bindings, Builder, Config, DocumentationStyle, Language, Style};
use heck::ToShoutySnakeCase;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// The C name and the number of each status: success, and each `ErrorKind`.
fn statuses() -> Result<Vec<(String, i32)>> {
    let source = syn::parse_file(&std::fs::read_to_string(in_repository("src/error.rs"))?)?;
    let kinds = source.items.iter().find_map(|item| match item {
        syn::Item::Enum(kinds) if kinds.ident == "ErrorKind" => Some(&kinds.variants),
        _ => None,
    });
    let mut all = vec![("DUNNAGE_OK".into(), 0)];
    for kind in kinds.ok_or("src/error.rs has no ErrorKind")? {
        let Some((_, syn::Expr::Lit(syn::ExprLit { lit: syn::Lit::Int(number), .. }))) = &kind.discriminant
        else {
            return Err(format!("ErrorKind::{} needs a number", kind.ident).into());
        };
        all.push((
            format!("DUNNAGE_ERROR_{}", kind.ident.to_string().to_shouty_snake_case()),
            number.base10_parse()?,
        ));
    }
    all.sort_by_key(|status| status.1);
    Ok(all)
}

fn literal(constant: &Constant) -> Result<String> {
    let (sign, magnitude) = match &constant.value {
        Literal::PostfixUnaryOp { op: "-", value } => ("-", &**value),
        other => ("", other),
    };
    match magnitude {
        Literal::Expr(text) => Ok(format!("{sign}{text}")),
        _ => Err(format!("{} must be a plain number", constant.export_name).into()),
    }
}

fn bindings() -> Result<Bindings> {
    let config = Config {
        language: Language::C,
        style: Style::Both,
        documentation_style: DocumentationStyle::C99,
        line_length: 120,
        tab_width: 4,
        cpp_compat: true,
        no_includes: true,
        usize_is_size_t: true,
        ..Config::default()
    };
    Ok(Builder::new().with_config(config).with_src(in_repository("ffi/capi/src/lib.rs")).generate()?)
}

/// Each generated file, with what it should hold.
fn files() -> Result<[(PathBuf, String); 3]> {
    let (bindings, statuses) = (bindings()?, statuses()?);
    let parts =
        [env!("CARGO_PKG_VERSION_MAJOR"), env!("CARGO_PKG_VERSION_MINOR"), env!("CARGO_PKG_VERSION_PATCH")];
    let version = parts.iter().fold(0, |version, part| version * 100 + part.parse().unwrap_or(0)).to_string();
    let mut declarations = Vec::new();
    bindings.write(&mut declarations);
    let values: Vec<_> = statuses.iter().map(|(name, number)| format!("    {name} = {number}")).collect();
    let header = include_str!("../header.h.in")
        .replace("@VERSION@", &version)
        .replace("@STATUSES@", &values.join(",\n"))
        .replace("@DECLARATIONS@", &format!("\n{}", String::from_utf8(declarations)?));
    let module = fortran::module(&bindings, &statuses)?.replace("@VERSION@", &version);
    Ok([
        (in_repository("ffi/include/dunnage.h"), header),
        (in_repository("ffi/fortran/dunnage.f90"), module),
        (in_repository("ffi/python/dunnage/raw.py"), python::module(&bindings, &statuses)?),
    ])
}

fn main() -> Result<()> {
    Ok(files()?.iter().try_for_each(|(path, text)| std::fs::write(path, text))?)
}

#[test]
fn the_committed_files_are_current() {
    for (path, text) in files().unwrap() {
        let is_current = std::fs::read_to_string(&path).unwrap() == text;
        assert!(is_current, "{} is out of date. Run `cargo run -p dunnage-generate`.", path.display());
    }
}

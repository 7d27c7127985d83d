//! The C declarations as ctypes' structs and functions.

use std::collections::HashMap;

use cbindgen::Bindings;
use cbindgen::ir::{Function, IntKind, ItemContainer, PrimitiveType, Struct, Type};

use crate::{Result, in_repository, literal};

fn unprefixed(name: &str) -> &str {
    name.strip_prefix("dunnage_").or(name.strip_prefix("DUNNAGE_")).unwrap_or(name)
}

/// The ctypes form of the structs and typedefs seen so far. cbindgen lists each before its first use.
#[derive(Default)]
struct Known(HashMap<String, String>);

impl Known {
    /// `None` for void and for opaque types.
    fn form(&self, c_type: &Type) -> Option<String> {
        Some(match c_type {
            Type::Ptr { ty, is_const, .. } => match self.form(ty).as_deref() {
                Some("c.c_char") if *is_const => "c.c_char_p".into(),
                // A string that the caller frees must stay an address.
                None | Some("c.c_char") => "c.c_void_p".into(),
                Some(target) => format!("c.POINTER({target})"),
            },
            // Unlike a function type, an address may be None. A callback converts to one.
            Type::FuncPtr { .. } => "c.c_void_p".into(),
            Type::Path(path) => self.0.get(path.export_name())?.clone(),
            Type::Array(element, length) => format!("{} * {}", self.form(element)?, length.as_str()),
            Type::Primitive(PrimitiveType::Char) => "c.c_char".into(),
            Type::Primitive(PrimitiveType::Double) => "c.c_double".into(),
            Type::Primitive(PrimitiveType::Integer { kind, signed, .. }) => {
                let (sign, name) = match kind {
                    IntKind::B8 => ("u", "int8"),
                    IntKind::B16 | IntKind::Short => ("u", "int16"),
                    IntKind::B32 | IntKind::Int => ("u", "int32"),
                    IntKind::B64 | IntKind::Long | IntKind::LongLong => ("u", "int64"),
                    IntKind::Size | IntKind::SizeT => ("", if *signed { "ssize_t" } else { "size_t" }),
                };
                format!("c.c_{}{name}", if *signed { "" } else { sign })
            }
            Type::Primitive(_) => return None,
        })
    }

    fn require(&self, c_type: &Type, name: &str) -> Result<String> {
        Ok(self.form(c_type).ok_or_else(|| format!("the type of {name} has no ctypes form"))?)
    }

    fn class(&mut self, item: &Struct) -> Result<String> {
        let name = unprefixed(&item.export_name);
        let (mut annotations, mut fields) = (String::new(), String::new());
        for field in &item.fields {
            let form = self.require(&field.ty, &field.name)?;
            let annotation = match form.as_str() {
                "c.c_void_p" => "int | None",
                "c.c_char_p" => "builtins.bytes | None",
                _ if form.starts_with("c.c_char *") => "builtins.bytes",
                _ if matches!(field.ty, Type::Primitive(PrimitiveType::Integer { .. })) => "int",
                _ => "Any",
            };
            annotations += &format!("    {}: {annotation}\n", field.name);
            fields += &format!("        (\"{}\", {form}),\n", field.name);
        }
        self.0.insert(item.export_name.clone(), name.into());
        Ok(format!("\n\nclass {name}(Struct):\n{annotations}    _fields_ = [\n{fields}    ]\n"))
    }

    fn function(&self, function: &Function) -> Result<String> {
        let name = unprefixed(function.path.name());
        let (binder, result) = match &function.ret {
            Type::Path(path) if path.export_name() == "dunnage_status" => ("checked", None),
            other => ("function", Some(self.form(other).unwrap_or("None".into()))),
        };
        let arguments = function.args.iter().map(|argument| self.require(&argument.ty, name));
        let forms = result.map(Ok).into_iter().chain(arguments).collect::<Result<Vec<_>>>()?;
        let forms: String = forms.iter().map(|form| format!(", {form}")).collect();
        Ok(format!("{name} = {binder}(\"{}\"{forms})\n", function.path.name()))
    }
}

/// The names in the library's table of NCCL's functions.
fn nccl_functions() -> Result<String> {
    let source = std::fs::read_to_string(in_repository("src/sys/nccl/loaded.rs"))?;
    let table = source.lines().skip_while(|line| !line.starts_with("function_table!")).skip(1);
    let names = table.take_while(|line| *line != "});").filter_map(|line| line.trim().split_once('('));
    Ok(names.map(|(name, _)| name).collect::<Vec<_>>().join("\n"))
}

pub fn module(bindings: &Bindings, statuses: &[(String, i32)]) -> Result<String> {
    let (mut known, mut text) = (Known::default(), String::new());
    for (name, number) in statuses {
        text += &format!("{} = {number}\n", unprefixed(name));
    }
    for constant in &bindings.constants {
        text += &format!("{} = {}\n", unprefixed(&constant.export_name), literal(constant)?);
    }
    for item in &bindings.items {
        match item {
            ItemContainer::Struct(item) => text += &known.class(item)?,
            ItemContainer::Typedef(item) => {
                known.0.insert(item.export_name.clone(), known.require(&item.aliased, &item.export_name)?);
            }
            _ => {}
        }
    }
    text += "\n\n";
    for function in &bindings.functions {
        text += &known.function(function)?;
    }
    Ok(include_str!("../raw.py.in").replace("@DECLARATIONS@", &text).replace("@NCCL@", &nccl_functions()?))
}

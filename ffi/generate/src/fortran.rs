//! The C declarations as Fortran's constants, `bind(c)` types and interfaces.

use std::collections::{HashMap, HashSet};

use cbindgen::Bindings;
use cbindgen::ir::{Function, IntKind, ItemContainer, PrimitiveType, Struct, Type};

use crate::{Result, literal};

const POINTER: &str = "type(c_ptr)";

/// How a value of a C type is declared, initialised and laid out on a 64-bit machine.
#[derive(Clone)]
struct Value {
    declaration: String,
    dimension: String,
    zero: String,
    bytes: usize,
    alignment: usize,
}

impl Value {
    fn scalar(declaration: &str, zero: &str, bytes: usize) -> Self {
        Self {
            declaration: declaration.into(),
            dimension: String::new(),
            zero: zero.into(),
            bytes,
            alignment: bytes,
        }
    }
}

/// The structs and typedefs seen so far. cbindgen lists each before its first use by value.
#[derive(Default)]
struct Known(HashMap<String, Value>);

impl Known {
    /// `None` for void and for opaque types.
    fn value(&self, c_type: &Type) -> Option<Value> {
        Some(match c_type {
            Type::Ptr { .. } => Value::scalar(POINTER, "c_null_ptr", 8),
            Type::FuncPtr { .. } => Value::scalar("type(c_funptr)", "c_null_funptr", 8),
            Type::Path(path) => self.0.get(path.export_name())?.clone(),
            Type::Array(element, length) => {
                let (element, length) = (self.value(element)?, length.as_str().parse::<usize>().ok()?);
                Value { dimension: format!("({length})"), bytes: element.bytes * length, ..element }
            }
            Type::Primitive(PrimitiveType::Char) => Value::scalar("character(kind=c_char)", "c_null_char", 1),
            Type::Primitive(PrimitiveType::Double) => Value::scalar("real(c_double)", "0", 8),
            Type::Primitive(PrimitiveType::Integer { kind, .. }) => {
                let (kind, bytes) = match kind {
                    IntKind::B8 => ("c_int8_t", 1),
                    IntKind::B16 | IntKind::Short => ("c_int16_t", 2),
                    IntKind::B32 => ("c_int32_t", 4),
                    IntKind::Int => ("c_int", 4),
                    IntKind::B64 | IntKind::Long | IntKind::LongLong => ("c_int64_t", 8),
                    IntKind::Size | IntKind::SizeT => ("c_size_t", 8),
                };
                Value::scalar(&format!("integer({kind})"), "0", bytes)
            }
            Type::Primitive(_) => return None,
        })
    }

    fn require(&self, c_type: &Type, name: &str) -> Result<Value> {
        Ok(self.value(c_type).ok_or_else(|| format!("the type of {name} has no Fortran form"))?)
    }

    fn derived_type(&mut self, item: &Struct) -> Result<String> {
        let name = &item.export_name;
        let fields = item.fields.iter().map(|field| Ok((&field.name, self.require(&field.ty, &field.name)?)));
        let fields = fields.collect::<Result<Vec<_>>>()?;
        let end =
            fields.iter().fold(0usize, |end, (_, value)| end.next_multiple_of(value.alignment) + value.bytes);
        let alignment = fields.iter().map(|(_, value)| value.alignment).max().unwrap_or(1);
        let bytes = end.next_multiple_of(alignment);
        if bytes != end && fields[0].0 == "struct_size" {
            return Err(format!("{name} ends in padding, which a later field would take for a value").into());
        }
        let mut text = format!("  type, bind(c) :: {name}\n");
        for (field, Value { declaration, dimension, zero, .. }) in fields {
            let initial = if field == "struct_size" { bytes.to_string() } else { zero };
            text += &format!("    {declaration} :: {field}{dimension} = {initial}\n");
        }
        let whole = Value::scalar(&format!("type({name})"), &format!("{name}()"), bytes);
        self.0.insert(name.clone(), Value { alignment, ..whole });
        Ok(text + "  end type\n\n")
    }

    /// The declaration of an argument, given the name of the one after it.
    fn dummy(&self, c_type: &Type, name: &str, next: &str) -> Result<String> {
        let Type::Ptr { ty: target, is_const, .. } = c_type else {
            return Ok(format!("{}, value :: {name}", self.require(c_type, name)?.declaration));
        };
        let Some(Value { declaration, .. }) = self.value(target) else {
            return Ok(format!("{POINTER}, value :: {name}"));
        };
        let is_array = next == "capacity" || next.ends_with("count") || declaration.starts_with("character");
        let intent = if *is_const { "in" } else { "inout" };
        let optional = if name.ends_with("options") { ", optional" } else { "" };
        Ok(format!(
            "{declaration}, intent({intent}){optional} :: {name}{}",
            if is_array { "(*)" } else { "" }
        ))
    }

    fn interface(&self, function: &Function) -> Result<String> {
        let (name, result) = (function.path.name(), self.value(&function.ret));
        let sort = if result.is_some() { "function" } else { "subroutine" };
        let names: Vec<_> =
            function.args.iter().map(|argument| argument.name.as_deref().unwrap_or("unnamed")).collect();
        let mut text = format!("    {sort} {name}({}) bind(c)\n", names.join(", "));
        if text.len() > 120 {
            text = format!("    {sort} {name}( &\n        {}) bind(c)\n", names.join(", "));
        }
        text += "      import\n";
        for (position, argument) in function.args.iter().enumerate() {
            let next = names.get(position + 1).unwrap_or(&"");
            text += &format!("      {}\n", self.dummy(&argument.ty, names[position], next)?);
        }
        text.extend(result.map(|result| format!("      {} :: {name}\n", result.declaration)));
        Ok(text + &format!("    end {sort}\n\n"))
    }
}

pub fn module(bindings: &Bindings, statuses: &[(String, i32)]) -> Result<String> {
    let (mut known, mut constants, mut types) = (Known::default(), String::new(), String::new());
    for item in &bindings.items {
        match item {
            ItemContainer::Struct(item) => types += &known.derived_type(item)?,
            ItemContainer::Typedef(item) => {
                known.0.insert(item.export_name.clone(), known.require(&item.aliased, &item.export_name)?);
            }
            _ => {}
        }
    }
    for (name, number) in statuses {
        constants += &format!("  integer(c_int32_t), parameter :: {name} = {number}\n");
    }
    constants += "\n";
    let functions: HashSet<_> = bindings.functions.iter().map(|function| function.path.name()).collect();
    for constant in &bindings.constants {
        let name = &constant.export_name;
        if functions.contains(&*name.to_lowercase()) || known.0.contains_key(&name.to_lowercase()) {
            return Err(format!("Fortran cannot tell {name} from {}", name.to_lowercase()).into());
        }
        let value = literal(constant)?;
        constants +=
            &format!("  {}, parameter :: {name} = {value}\n", known.require(&constant.ty, name)?.declaration);
    }
    let functions = bindings.functions.iter().map(|function| known.interface(function));
    Ok(include_str!("../module.f90.in")
        .replace("@CONSTANTS@", &constants)
        .replace("@TYPES@\n", &types)
        .replace("@FUNCTIONS@\n", &functions.collect::<Result<String>>()?))
}

//! Numbers, sizes and switches as people type them. Each takes trimmed lower-case text.

use std::str::FromStr;

/// A value, or a description of what would have been one.
pub(crate) type Parsed<T> = Result<T, String>;

/// Text as the parsers take it.
pub(crate) fn plain(text: &str) -> String {
    text.trim().to_ascii_lowercase().replace('-', "_")
}

pub(crate) fn number<T: FromStr>(text: &str) -> Parsed<T> {
    text.parse().map_err(|_| "a whole number".into())
}

pub(crate) fn choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Parsed<T> {
    let found = choices.iter().find(|choice| choice.0 == text);
    found.map(|choice| choice.1).ok_or_else(|| choices.iter().map(|c| c.0).collect::<Vec<_>>().join(" or "))
}

pub(crate) fn switch(text: &str) -> Parsed<bool> {
    match text {
        "on" | "true" | "yes" | "1" => Ok(true),
        "off" | "false" | "no" | "0" => Ok(false),
        _ => Err("on or off".into()),
    }
}

/// Every unit is a power of 1024, however it is spelt. A fraction is rounded down to whole bytes.
pub(crate) fn size(text: &str) -> Parsed<usize> {
    let bytes = || {
        let (amount, unit) =
            text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
        let power = match unit.trim_start().as_bytes() {
            b"" | b"b" => 0,
            [prefix] | [prefix, b'b' | b'i'] | [prefix, b'i', b'b'] => {
                b"kmgt".iter().position(|known| known == prefix)? + 1
            }
            _ => return None,
        };
        let (whole, fraction) = amount.split_once('.').filter(|_| power > 0).unwrap_or((amount, ""));
        let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
        usize::try_from(digits.checked_mul(1 << (10 * power))? / 10u128.checked_pow(fraction.len() as u32)?)
            .ok()
    };
    bytes().ok_or_else(|| "a size such as 512M or 2GiB".into())
}

//! Numbers and names as people read them. Nothing here makes markup.

const LONGEST_NAME: usize = 120;
const LONGEST_REASON: usize = 1000;

/// With separators: 100,000.
pub fn count(number: impl ToString) -> String {
    let digits = number.to_string();
    let groups = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy);
    groups.collect::<Vec<_>>().join(",")
}

pub fn counted(number: usize, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

/// In binary units, to three digits or more.
pub fn size(bytes: u128) -> String {
    const UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let power = (bytes.max(1).ilog2() as usize / 10).min(UNITS.len() - 1);
    let value = bytes as f64 / (1u64 << (10 * power)) as f64;
    let decimals = match value {
        _ if bytes.is_multiple_of(1 << (10 * power)) => 0,
        ..10.0 => 2,
        ..100.0 => 1,
        _ => 0,
    };
    format!("{value:.decimals$}\u{a0}{}", UNITS[power])
}

/// A blank one is quoted.
pub fn name(text: &str) -> String {
    let shown = visible(text, LONGEST_NAME);
    if shown.trim().is_empty() { format!("\"{shown}\"") } else { shown }
}

pub fn reason(text: &str) -> String {
    visible(text, LONGEST_REASON)
}

/// Cuts a text short, and spells out the characters that would not show or would reorder their neighbours.
fn visible(text: &str, most: usize) -> String {
    let mut shown = String::new();
    for (index, character) in text.chars().enumerate().take(most + 1) {
        match character {
            _ if index == most => shown.push('…'),
            '\0'..='\x1f' | '\x7f'..='\u{9f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                shown.extend(character.escape_default());
            }
            _ => shown.push(character),
        }
    }
    shown
}

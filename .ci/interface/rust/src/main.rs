//! Prints each public item in the given file of rustdoc's JSON, as its id and its declaration.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let json = std::env::args_os().nth(1).ok_or("usage: dunnage-interface RUSTDOC.json")?;
    for item in public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?.items() {
        println!("{} {item}", item.id().0);
    }
    Ok(())
}

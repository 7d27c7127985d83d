//! Reading a snapshot as it was saved, and writing a page without losing anything.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE};

/// About 1.5 million buffers.
const MOST_BYTES: u64 = 256 << 20;

pub fn is_standard(path: &Path) -> bool {
    path.as_os_str() == "-"
}

/// Only `.json` is replaced, so that `snapshot.0` and `snapshot.1` get a page each.
pub fn default_output(input: &Path) -> PathBuf {
    if is_standard(input) {
        return input.into();
    }
    let is_json = input.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
    let mut output = if is_json { input.with_extension("") } else { input.into() }.into_os_string();
    output.push(".html");
    output.into()
}

/// The text, and which file it came from.
pub fn read(path: &Path) -> Result<(String, Metadata), String> {
    let unreadable = |error: io::Error| format!("{error}. Name a snapshot file that you can read.");
    let file = match is_standard(path) {
        true => io::stdin().as_fd().try_clone_to_owned().map(File::from),
        false => File::open(path),
    };
    let file = file.map_err(unreadable)?;
    let (metadata, mut bytes) = (file.metadata().map_err(unreadable)?, Vec::new());
    // A pipe's size shows only by reading it.
    if metadata.len() > MOST_BYTES
        || file.take(MOST_BYTES + 1).read_to_end(&mut bytes).map_err(unreadable)? as u64 > MOST_BYTES
    {
        return Err(format!(
            "it is larger than the {} MiB that a report reads. Check that it is a snapshot, or take one with fewer \
             live buffers.",
            MOST_BYTES >> 20
        ));
    }
    Ok((decode(&bytes)?, metadata))
}

fn decode(bytes: &[u8]) -> Result<String, &'static str> {
    let encoding = match bytes {
        [] => return Err("it is empty. Check that the program wrote the snapshot and closed the file."),
        // Earlier releases read UTF-16 without a byte order mark too.
        [_, 0, ..] => UTF_16LE,
        [0, ..] => UTF_16BE,
        _ => UTF_8,
    };
    let (text, _, is_malformed) = encoding.decode(bytes);
    let cause = "it is neither UTF-8 nor UTF-16. If it is compressed, use `zcat FILE | dunnage report -`. Otherwise \
                 save it as UTF-8.";
    if is_malformed { Err(cause) } else { Ok(text.into_owned()) }
}

/// A file is replaced only by a whole page, and never if it is `source`.
pub fn write(path: &Path, page: &str, source: &Metadata) -> io::Result<()> {
    let not_the_source = |target: &Metadata| match target.is_file()
        && (target.dev(), target.ino()) == (source.dev(), source.ino())
    {
        true => Err(io::Error::other("it is the snapshot itself")),
        false => Ok(()),
    };
    if is_standard(path) {
        let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        not_the_source(&output.metadata()?)?;
        return match output.write_all(page.as_bytes()) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            result => result,
        };
    }
    match fs::metadata(path) {
        Ok(old) if old.is_file() => {
            not_the_source(&old)?;
            // Renaming would get round a write protection.
            File::options().write(true).open(path)?;
            replace(&path.canonicalize()?, page, Some(old.permissions()))
        }
        // A pipe or a device must stay what it is.
        Ok(_) => fs::write(path, page),
        Err(_) => replace(path, page, None),
    }
}

fn replace(path: &Path, page: &str, permissions: Option<Permissions>) -> io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    let usual = Permissions::from_mode(0o666);
    // These errors would otherwise name the temporary file.
    let plain = |error: io::Error| io::Error::from(error.kind());
    let mut file =
        tempfile::Builder::new().prefix(".dunnage").permissions(usual).tempfile_in(folder).map_err(plain)?;
    permissions.map_or(Ok(()), |permissions| file.as_file().set_permissions(permissions))?;
    file.as_file_mut().write_all(page.as_bytes())?;
    file.as_file().sync_all()?;
    file.persist(path).map(drop).map_err(|failure| failure.error)
}

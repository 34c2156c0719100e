//! The embedded `libfakeverbs.so`.

use std::io;
use std::path::PathBuf;

const LIBRARY: &[u8] = include_bytes!(env!("FAKEVERBS_LIBRARY_FILE"));

/// The library's path, for `LD_PRELOAD`. It is unpacked on first use.
pub fn path() -> io::Result<PathBuf> {
    let directory =
        std::env::temp_dir().join(format!("fakeverbs-{}-{}", nix::unistd::getuid(), env!("FAKEVERBS_LIBRARY_ID")));
    let path = directory.join("libfakeverbs.so");
    if !path.exists() {
        std::fs::create_dir_all(&directory)?;
        let file = tempfile::NamedTempFile::new_in(&directory)?;
        std::fs::write(file.path(), LIBRARY)?;
        file.persist(&path)?;
    }
    Ok(path)
}

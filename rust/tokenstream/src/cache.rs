//! The cache folder: naming entries, locking them, and replacing them atomically.
//!
//! Correctness rests on `rename` alone, which is atomic on NFS too. Locks only save work, so a
//! file system without them is still safe.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_64;

use crate::error::{IoContext, Result};

/// Changes whenever a file is written to, even if its modification time is then put back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub(crate) struct Stamp {
    pub size: u64,
    times: [i64; 4],
}

impl Stamp {
    pub fn of(path: &Path) -> Result<Self> {
        let file = fs::metadata(path).reading(path)?;
        let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
        Ok(Self { size: file.len(), times })
    }
}

pub(crate) fn digest(value: &impl Serialize) -> u64 {
    xxh3_64(&serde_json::to_vec(value).expect("keys are plain data"))
}

fn host() -> String {
    let mut name = [0u8; 256];
    // SAFETY: the buffer is as long as the length given.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len()) };
    format!("{:016x}", xxh3_64(&name))
}

/// The files made from one version of a source file with one set of options, which are
/// `CACHE/NAME-PATH/STAMP/KEY.*`.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    folder: PathBuf,
    key: u64,
}

impl Entry {
    pub fn new(
        cache_dir: &Path,
        source: &Path,
        stamp: Stamp,
        key: &impl Serialize,
    ) -> Result<Self> {
        let source = source.canonicalize().reading(source)?;
        let name = source.file_name().unwrap_or_default().to_string_lossy();
        let name: String = name.chars().take(40).collect();
        let folder = format!("{name}-{:016x}", xxh3_64(source.as_os_str().as_bytes()));
        let version = format!("{:016x}", digest(&stamp));
        Ok(Self { folder: cache_dir.join(folder).join(version), key: digest(key) })
    }

    /// A further entry that depends on this one.
    pub fn derive(&self, key: &impl Serialize) -> Self {
        Self { folder: self.folder.clone(), key: digest(&(self.key, key)) }
    }

    pub fn path(&self, extension: &str) -> PathBuf {
        self.folder.join(format!("{:016x}.{extension}", self.key))
    }

    /// Returns what `load` finds, after running `build` if it finds nothing; or `None` while
    /// another process is building. The system drops the lock of a process that is killed.
    pub fn load_or_build<T>(
        &self,
        load: impl Fn() -> Option<T>,
        build: impl FnOnce() -> Result<()>,
    ) -> Result<Option<T>> {
        if let Some(found) = load() {
            return Ok(Some(found));
        }
        fs::create_dir_all(&self.folder).caching(&self.folder)?;
        let path = self.path("lock");
        let lock = File::options().append(true).create(true).open(&path).caching(&path)?;
        let held = match lock.try_lock() {
            Ok(()) => Some(Lock(lock)),
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(_)) => None,
        };
        if let Some(found) = load() {
            return Ok(Some(found));
        }
        // Tidying is best effort: in a shared cache, the files may be someone else's.
        let _ = self.tidy(held.is_some());
        build()?;
        let unreadable = || io::Error::other("a new index could not be read back");
        load().ok_or_else(unreadable).caching(&self.folder).map(Some)
    }

    /// Removes what this host left behind: drafts of killed builds, and entries for earlier
    /// versions of the file. Another host may have a file of its own at the same path.
    fn tidy(&self, locked: bool) -> io::Result<()> {
        let host = host();
        File::create(self.folder.join(&host))?;
        for version in fs::read_dir(self.folder.parent().unwrap_or(&self.folder))? {
            let version = version?.path();
            if version != self.folder && version.join(&host).exists() {
                fs::remove_dir_all(version)?;
            }
        }
        let ours = format!("{:016x}.draft-{host}", self.key);
        for file in fs::read_dir(&self.folder)? {
            let file = file?;
            if locked && file.file_name().as_bytes().starts_with(ours.as_bytes()) {
                fs::remove_file(file.path())?;
            }
        }
        Ok(())
    }

    pub fn draft(&self, extension: &str) -> Result<Draft> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        let (process, count) = (std::process::id(), COUNT.fetch_add(1, Relaxed));
        let path = self.path(&format!("draft-{}-{process}-{count}", host()));
        let file = BufWriter::with_capacity(1 << 18, File::create(&path).caching(&path)?);
        Ok(Draft { file, path, target: self.path(extension), len: 0 })
    }
}

/// Unlocks explicitly, since a child forked meanwhile would keep a merely closed file locked.
struct Lock(File);

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

/// A file that takes its real name only once it is whole. It is not synced: readers check every
/// row, so what a power cut loses is noticed and rebuilt.
pub(crate) struct Draft {
    file: BufWriter<File>,
    path: PathBuf,
    target: PathBuf,
    len: u64,
}

impl Draft {
    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.len += bytes.len() as u64;
        self.file.write_all(bytes).caching(&self.path)
    }

    /// Opens what has been written so far.
    pub fn reopen(&mut self) -> Result<File> {
        self.file.flush().and_then(|()| File::open(&self.path)).caching(&self.path)
    }

    pub fn publish(mut self) -> Result<()> {
        self.file.flush().and_then(|()| fs::rename(&self.path, &self.target)).caching(&self.target)
    }

    /// Publishes an index, which ends in `summary` as JSON, its length and checksum, and `magic`.
    pub fn publish_with(mut self, summary: &impl Serialize, magic: &str) -> Result<()> {
        let json = serde_json::to_vec(summary).expect("a summary is plain data");
        let seal = [json.len() as u64, xxh3_64(&json)].map(u64::to_le_bytes);
        for part in [&json, seal.as_flattened(), magic.as_bytes()] {
            self.write(part)?;
        }
        self.publish()
    }
}

/// The summary that [`Draft::publish_with`] put at the end of `file`, and how many bytes precede it.
pub(crate) fn read_summary<T: DeserializeOwned>(file: &[u8], magic: &str) -> Option<(T, usize)> {
    let (rest, checksum) = file.strip_suffix(magic.as_bytes())?.split_last_chunk()?;
    let (rest, length) = rest.split_last_chunk()?;
    let start = rest.len().checked_sub(usize::try_from(u64::from_le_bytes(*length)).ok()?)?;
    let json =
        Some(&rest[start..]).filter(|json| xxh3_64(json) == u64::from_le_bytes(*checksum))?;
    Some((serde_json::from_slice(json).ok()?, start))
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

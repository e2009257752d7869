//! The cache folder: naming entries, locking them, and replacing them atomically.
//!
//! Correctness rests on `rename` alone, which is atomic on NFS too. Locks only save work, so a
//! file system without them is still safe.

use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::Serialize;
use serde::de::DeserializeOwned;
use xxhash_rust::xxh3::xxh3_64;

use crate::audience::Audience;
use crate::error::{Error, IoContext, Result};

/// How often a build starts again because the cache was deleted under it.
const RESTARTS: u32 = 3;

/// Changes whenever a file is written to, even if its modification time is then put back.
/// It also changes when only the file's mode, owner or links do.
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

pub(crate) fn host() -> String {
    let mut name = [0u8; 256];
    // SAFETY: the buffer is as long as the length given.
    unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len()) };
    format!("{:016x}", xxh3_64(&name))
}

/// A name that no other running process has, and that this one has not used.
pub(crate) fn unique_name() -> String {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    // Containers may share both a host name and a process id.
    let random = RandomState::new().hash_one(COUNT.fetch_add(1, Relaxed));
    format!("{}-{}-{random:016x}", host(), std::process::id())
}

/// The folder for all that is made from one source file: `CACHE/indexes/XX/NAME-PATH`.
#[derive(Debug)]
pub(crate) struct Shelf {
    folder: PathBuf,
    source: PathBuf,
    id: u64,
    audience: Audience,
}

impl Shelf {
    pub fn of(cache_dir: &Path, source: &Path) -> Result<Self> {
        let source = source.canonicalize().reading(source)?;
        let name = source.file_name().unwrap_or_default().to_string_lossy();
        let name: String = name.chars().take(40).collect();
        let id = xxh3_64(source.as_os_str().as_bytes());
        Ok(Self {
            folder: cache_dir.join(format!("indexes/{:02x}/{name}-{id:016x}", id >> 56)),
            id,
            audience: Audience::of(&source).reading(&source)?,
            source,
        })
    }

    /// A source that has been made private is a new version, so the open copy of it is tidied away.
    pub fn version(&self, stamp: Stamp) -> u64 {
        digest(&(self.id, stamp, self.audience))
    }

    /// The files here, each with its version, if this host has built for that version. Another
    /// host may have a source of its own at the same path.
    pub fn files_of_this_host(&self) -> Vec<(u64, PathBuf)> {
        let listed = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let with_version = |file: fs::DirEntry| {
            let version = u64::from_str_radix(file.file_name().to_str()?.get(..16)?, 16).ok()?;
            Some((version, file.path()))
        };
        let mut files: Vec<_> = listed.filter_map(with_version).collect();
        let host = host();
        let is_mark = |path: &Path| path.extension().is_some_and(|end| *end == *host);
        let ours: Vec<_> =
            files.iter().filter(|file| is_mark(&file.1)).map(|file| file.0).collect();
        files.retain(|(version, _)| ours.contains(version));
        // A mark comes last, so that tidying which is cut short can be finished.
        files.sort_by_key(|(_, path)| is_mark(path));
        files
    }
}

/// The files made from one version of a source file with one set of options, which are
/// `SHELF/VERSION-KEY.*`. `SHELF/VERSION.HOST` marks each host that has built any, and holds the
/// source's path. `tokenstream cache` reads these names too.
#[derive(Clone, Debug)]
pub(crate) struct Entry {
    shelf: Arc<Shelf>,
    audience: Audience,
    pub version: u64,
    key: u64,
}

impl Entry {
    pub fn new(
        cache_dir: &Path,
        source: &Path,
        stamp: Stamp,
        key: &impl Serialize,
    ) -> Result<Self> {
        let shelf = Arc::new(Shelf::of(cache_dir, source)?);
        Ok(Self {
            version: shelf.version(stamp),
            audience: shelf.audience,
            shelf,
            key: digest(key),
        })
    }

    /// The entry, for files that also hold content of `other`.
    pub fn quoting(self, other: &Path) -> Result<Self> {
        let theirs = other.canonicalize().and_then(|path| Audience::of(&path)).reading(other)?;
        Ok(Self { audience: self.audience.and(theirs), ..self.derive(&theirs) })
    }

    /// A further entry that depends on this one.
    pub fn derive(&self, key: &impl Serialize) -> Self {
        Self { key: digest(&(self.key, key)), ..self.clone() }
    }

    pub fn path(&self, extension: &str) -> PathBuf {
        self.shelf.folder.join(format!("{:016x}-{:016x}.{extension}", self.version, self.key))
    }

    /// Returns what `load` finds, after running `build` if it finds nothing; or `None` while
    /// another process is building. The system drops the lock of a process that is killed.
    pub fn load_or_build<T>(
        &self,
        load: impl Fn() -> Option<T>,
        build: impl Fn() -> Result<()>,
    ) -> Result<Option<T>> {
        if let Some(found) = load() {
            return Ok(Some(found));
        }
        for _ in 0..RESTARTS {
            match self.build_alone(&load, &build) {
                Err(Error::Cache { source, .. }) if source.kind() == ErrorKind::NotFound => {}
                outcome => return outcome,
            }
        }
        self.build_alone(&load, &build)
    }

    fn build_alone<T>(
        &self,
        load: impl Fn() -> Option<T>,
        build: impl Fn() -> Result<()>,
    ) -> Result<Option<T>> {
        let path = self.path("lock");
        self.mark()?;
        let lock = File::create(&path).caching(&path)?;
        let _held = match lock.try_lock() {
            Ok(()) => Some(Lock(lock)),
            Err(TryLockError::WouldBlock) => return Ok(None),
            Err(TryLockError::Error(_)) => None,
        };
        let found = match load() {
            Some(found) => found,
            None => {
                build()?;
                let lost =
                    || io::Error::new(ErrorKind::NotFound, "a new index cannot be read back");
                load().ok_or_else(lost).caching(&self.shelf.folder)?
            }
        };
        // Whoever comes later, and so locks another file, finds the result too.
        let _ = fs::remove_file(path);
        Ok(Some(found))
    }

    pub fn draft(&self, extension: &str) -> Result<Draft> {
        let path = self.path(&format!("draft-{}", unique_name()));
        self.mark()?;
        let file = BufWriter::with_capacity(1 << 18, self.audience.create(&path).caching(&path)?);
        Ok(Draft { file, path, target: self.path(extension), len: 0 })
    }

    fn mark(&self) -> Result<()> {
        let Shelf { folder, source, audience, .. } = &*self.shelf;
        let mark = folder.join(format!("{:016x}.{}", self.version, host()));
        if mark.exists() {
            return Ok(());
        }
        fs::create_dir_all(folder).caching(folder)?;
        match audience.create(&mark) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            file => file.and_then(|mut file| file.write_all(source.as_os_str().as_bytes())),
        }
        .caching(folder)
    }
}

pub(crate) fn is_draft(path: &Path) -> bool {
    path.extension().is_some_and(|end| end.as_bytes().starts_with(b"draft-"))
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

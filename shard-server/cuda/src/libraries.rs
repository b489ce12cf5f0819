//! Finds NVIDIA's libraries at run time, so that one binary serves hosts with and without them.
//!
//! cudarc opens the driver. It would miss the others under the versioned names that runtime-only installs and
//! NVIDIA's wheels use, and it panics where a user needs advice, so they are opened here.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsString, c_int};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fmt, fs, ptr};

use cudarc::driver::sys::{self, CUresult};
use shardfleet_backend::{Error, Result};

/// The environment variable that lists folders to search before any other.
pub const SETTING: &str = "SHARDFLEET_CUDA_LIBRARIES";

/// The major versions of CUDA that we can use, best first.
const MAJORS: [u32; 2] = [13, 12];
const OLDEST_DRIVER: Version = Version { major: 12, minor: 0 };
/// The first with a communicator that can start without blocking, and so be given a deadline.
const OLDEST_NCCL: Version = Version { major: 2, minor: 14 };

const DRIVER_FIX: &str = "Install NVIDIA's driver, 525 or later. In a container, install the NVIDIA Container Toolkit \
     on the host and pass `--gpus all` to Docker, or request `nvidia.com/gpu` in Kubernetes";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    pub major: u32,
    pub minor: u32,
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// Loads and starts the driver, and gives the newest CUDA that it supports. No cudarc call may come before this.
pub fn driver() -> Result<Version> {
    static DRIVER: OnceLock<std::result::Result<Version, String>> = OnceLock::new();
    DRIVER.get_or_init(start_driver).clone().map_err(Error::Device)
}

/// Whether there is a driver library at all, working or not.
pub fn driver_is_installed() -> bool {
    // SAFETY: this runs the initialisers of the system's own driver library.
    unsafe { sys::is_culib_present() }
}

fn start_driver() -> std::result::Result<Version, String> {
    if !driver_is_installed() {
        return Err(format!("cannot load libcuda.so.1, the NVIDIA driver's library. {DRIVER_FIX}"));
    }
    // SAFETY: the library is present, and every release of it has this function.
    match unsafe { sys::cuInit(0) } {
        CUresult::CUDA_SUCCESS => {}
        CUresult::CUDA_ERROR_NO_DEVICE => return Err(no_device(env::var("CUDA_VISIBLE_DEVICES").ok().as_deref())),
        CUresult::CUDA_ERROR_STUB_LIBRARY => {
            return Err("the libcuda that was found is the toolkit's stub, not a driver. Take the `stubs` folder off \
                        LD_LIBRARY_PATH"
                .into());
        }
        CUresult::CUDA_ERROR_SYSTEM_DRIVER_MISMATCH => {
            return Err("libcuda and NVIDIA's kernel module are of different versions. Reboot to finish the \
                        driver's upgrade, or take any other libcuda off LD_LIBRARY_PATH"
                .into());
        }
        CUresult::CUDA_ERROR_SYSTEM_NOT_READY => {
            return Err("the GPUs are not ready. On a host with NVSwitch, start nvidia-fabricmanager".into());
        }
        other => return Err(format!("libcuda cannot start: {}. Check that `nvidia-smi` works here", explain(other))),
    }
    let mut code = 0;
    // SAFETY: the pointer is to a live integer.
    check(unsafe { sys::cuDriverGetVersion(&mut code) }, "read the driver's version").map_err(|e| e.to_string())?;
    let version = Version { major: code as u32 / 1000, minor: code as u32 % 1000 / 10 };
    if version < OLDEST_DRIVER {
        return Err(format!("libcuda supports CUDA {version}, and {OLDEST_DRIVER} is needed. {DRIVER_FIX}"));
    }
    Ok(version)
}

fn no_device(visible: Option<&str>) -> String {
    match visible {
        Some(list) => format!("libcuda sees no GPU with CUDA_VISIBLE_DEVICES={list:?}. Correct it or unset it"),
        None => "libcuda sees no GPU. Check that `nvidia-smi -L` lists one; a container needs `--gpus all`".into(),
    }
}

/// Ends the process without running the libraries' exit handlers, which may wait for a kernel that will never finish.
pub fn exit_at_once(status: u8) -> ! {
    unsafe extern "C" {
        safe fn _exit(status: c_int) -> !;
    }
    _exit(status.into())
}

/// Turns a status of the driver into an error that says what could not be done, as in "list the GPUs".
pub fn check(result: CUresult, doing: &str) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        failure => Err(Error::Device(format!("cannot {doing}: {}", explain(failure)))),
    }
}

fn explain(result: CUresult) -> String {
    let (mut name, mut text) = (ptr::null(), ptr::null());
    // SAFETY: a status can only have come from a loaded driver, which stores static strings here, or null.
    unsafe {
        let _ = (sys::cuGetErrorName(result, &mut name), sys::cuGetErrorString(result, &mut text));
        if name.is_null() || text.is_null() {
            return format!("CUDA error {}", result as u32);
        }
        format!("{} ({})", CStr::from_ptr(text).to_string_lossy(), CStr::from_ptr(name).to_string_lossy())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Nvrtc,
    Cublas,
    Nccl,
}

impl Kind {
    /// File names, best first. A library of a later major version than the driver's cannot run on it.
    fn file_names(self, driver: Option<Version>) -> Vec<String> {
        let stem = match self {
            Kind::Nvrtc => "nvrtc",
            Kind::Cublas => "cublas",
            Kind::Nccl => return vec!["libnccl.so.2".into()],
        };
        let usable = MAJORS.into_iter().filter(|&major| driver.is_none_or(|driver| major <= driver.major));
        usable.map(|major| format!("lib{stem}.so.{major}")).collect()
    }

    fn wheel(self) -> &'static str {
        match self {
            Kind::Nvrtc => "nvidia-cuda-nvrtc-cu12",
            Kind::Cublas => "nvidia-cublas-cu12",
            Kind::Nccl => "nvidia-nccl-cu12",
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Kind::Nvrtc => "NVRTC",
            Kind::Cublas => "cuBLAS",
            Kind::Nccl => "NCCL",
        })
    }
}

/// A library that stays loaded until the process ends, so its functions may be copied freely.
pub struct Library {
    pub path: PathBuf,
    pub version: Version,
    handle: libloading::Library,
    /// What the library asks the loader for by name, which the loader may not find by itself.
    _companion: Option<libloading::Library>,
}

/// Opens a library, once in a process. NVRTC needs no driver.
pub fn open(kind: Kind) -> Result<&'static Library> {
    static OPENED: [OnceLock<std::result::Result<Library, String>>; 3] = [const { OnceLock::new() }; 3];
    let opened = OPENED[kind as usize].get_or_init(|| search(kind, driver().ok(), &folders(|name| env::var_os(name))));
    opened.as_ref().map_err(|message| Error::Device(message.clone()))
}

impl Library {
    /// # Safety
    /// `F` must be the function's true type.
    pub unsafe fn symbol<F: Copy>(&self, name: &str) -> Result<F> {
        // SAFETY: the caller vouches for the type.
        let found = unsafe { self.handle.get::<F>(name) };
        found.map(|symbol| *symbol).map_err(|_| {
            Error::Device(format!("{} has no function {name}. Install a newer release of it", self.path.display()))
        })
    }

    fn load(kind: Kind, path: &Path) -> std::result::Result<Self, String> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let blas_lt = (kind == Kind::Cublas).then(|| path.with_file_name(name.replace("cublas", "cublasLt")));
        let companion = blas_lt.and_then(|path| load_file(&path).ok());
        let unknown = Version { major: 0, minor: 0 };
        let mut library =
            Library { path: path.into(), version: unknown, handle: load_file(path)?, _companion: companion };
        library.version = library.read_version(kind).map_err(|error| error.to_string())?;
        match kind {
            Kind::Nvrtc => {
                let builtins = format!("libnvrtc-builtins.so.{}", library.version);
                let beside = load_file(&path.with_file_name(&builtins));
                library._companion = Some(beside.or_else(|_| load_file(builtins.as_ref()))?);
            }
            Kind::Nccl if library.version < OLDEST_NCCL => {
                return Err(format!("{} is {}, and {OLDEST_NCCL} is needed", path.display(), library.version));
            }
            _ => {}
        }
        Ok(library)
    }

    fn read_version(&self, kind: Kind) -> Result<Version> {
        let (mut major, mut minor): (c_int, c_int) = (0, 0);
        // SAFETY: these are the types in nvrtc.h, cublas_api.h and nccl.h, and the pointers are to live integers.
        unsafe {
            match kind {
                Kind::Nvrtc => {
                    type Function = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
                    self.symbol::<Function>("nvrtcVersion")?(&mut major, &mut minor);
                }
                Kind::Cublas => {
                    let property: unsafe extern "C" fn(c_int, *mut c_int) -> c_int =
                        self.symbol("cublasGetProperty")?;
                    property(0, &mut major);
                    property(1, &mut minor);
                }
                Kind::Nccl => {
                    let mut code = 0;
                    self.symbol::<unsafe extern "C" fn(*mut c_int) -> c_int>("ncclGetVersion")?(&mut code);
                    // Releases before 2.9 have one digit fewer.
                    let unit = if code < 10_000 { 1_000 } else { 10_000 };
                    (major, minor) = (code / unit, code % unit / 100);
                }
            }
        }
        Ok(Version { major: major as u32, minor: minor as u32 })
    }
}

fn load_file(path: &Path) -> std::result::Result<libloading::Library, String> {
    // SAFETY: this runs the initialisers of a library from the user's own search path.
    unsafe { libloading::Library::new(path) }.map_err(|error| match std::error::Error::source(&error) {
        Some(cause) => cause.to_string(),
        None => format!("{}: {error}", path.display()),
    })
}

fn search(kind: Kind, driver: Option<Version>, folders: &[PathBuf]) -> std::result::Result<Library, String> {
    let names = kind.file_names(driver);
    let mut refusals = String::new();
    let files = folders.iter().flat_map(|folder| names.iter().map(|name| folder.join(name)));
    for path in files.filter(|path| path.exists()) {
        match Library::load(kind, &path) {
            Ok(library) => return Ok(library),
            Err(cause) => refusals += &format!(" ({cause})"),
        }
    }
    // The loader's own cache knows folders that we do not.
    names.iter().find_map(|name| Library::load(kind, name.as_ref()).ok()).ok_or_else(|| {
        format!(
            "cannot load {kind}: found no usable {}{refusals}. Run `pip install {}`, or name the folder that holds it \
             in {SETTING}",
            names.join(" or "),
            kind.wheel()
        )
    })
}

/// Where to look, in order: the setting, the loader's path, toolkits, wheels, and the system.
fn folders(variable: impl Fn(&str) -> Option<OsString>) -> Vec<PathBuf> {
    let paths = |name: &str| -> Vec<PathBuf> {
        env::split_paths(&variable(name).unwrap_or_default()).filter(|path| !path.as_os_str().is_empty()).collect()
    };
    let mut toolkits = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].map(paths).concat();
    toolkits.extend(children(Path::new("/usr/local"), "cuda"));

    let mut pythons = ["VIRTUAL_ENV", "CONDA_PREFIX"].map(paths).concat();
    pythons.extend(paths("PATH").iter().filter_map(|bin| bin.parent()).map(PathBuf::from));
    pythons.extend(paths("HOME").iter().map(|home| home.join(".local")));
    let wheels = pythons
        .iter()
        .flat_map(|prefix| children(&prefix.join("lib"), "python3"))
        .flat_map(|python| ["site-packages", "dist-packages"].map(|packages| python.join(packages).join("nvidia")))
        .flat_map(|nvidia| children(&nvidia, ""))
        .map(|wheel| wheel.join("lib"));

    let mut folders = [SETTING, "LD_LIBRARY_PATH"].map(paths).concat();
    folders.extend(toolkits.iter().flat_map(|toolkit| [toolkit.join("lib64"), toolkit.join("lib")]));
    folders.extend(wheels);
    folders.extend([format!("/usr/lib/{}-linux-gnu", env::consts::ARCH).into(), "/usr/lib64".into()]);
    let mut seen = std::collections::HashSet::new();
    folders.retain(|folder| seen.insert(folder.clone()));
    folders
}

/// The entries of `folder` whose names start with `prefix`, sorted so that every rank finds the same library.
fn children(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut found: Vec<_> =
        entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix)).map(|e| e.path()).collect();
    found.sort();
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_newer_than_the_driver_is_not_tried() {
        let driver = |major| Some(Version { major, minor: 4 });
        assert_eq!(Kind::Nvrtc.file_names(driver(12)), ["libnvrtc.so.12"]);
        assert_eq!(Kind::Cublas.file_names(driver(13)), ["libcublas.so.13", "libcublas.so.12"]);
        assert_eq!(Kind::Nccl.file_names(None), ["libnccl.so.2"]);
    }

    #[test]
    fn the_setting_comes_before_toolkits_and_wheels() {
        let root = tempfile::tempdir().unwrap();
        let wheel = root.path().join("venv/lib/python3.12/site-packages/nvidia/cu13/lib");
        fs::create_dir_all(&wheel).unwrap();
        let found = folders(|name| match name {
            SETTING => Some("/first::/second".into()),
            "CUDA_HOME" => Some("/toolkit".into()),
            "PATH" => Some(root.path().join("venv/bin").into()),
            _ => None,
        });
        assert_eq!(found[..3], ["/first", "/second", "/toolkit/lib64"].map(PathBuf::from));
        assert!(found.contains(&wheel), "{found:?}");
    }
}

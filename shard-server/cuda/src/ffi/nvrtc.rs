//! NVIDIA's run-time compiler.

use std::{
    ffi::{CString, c_char, c_int, c_void},
    ptr::null_mut,
};

use shardfleet_backend::{Error, Result};

use super::owned_text;
use crate::libraries::Library;

type Program = *mut c_void;
type Texts = *const *const c_char;
type Create = unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int;
type Compile = unsafe extern "C" fn(Program, c_int, Texts) -> c_int;
type Size = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type Read = unsafe extern "C" fn(Program, *mut c_char) -> c_int;
type Destroy = unsafe extern "C" fn(*mut Program) -> c_int;
type Explain = unsafe extern "C" fn(c_int) -> *const c_char;

const INVALID_OPTION: c_int = 5;

/// Compiles the first of `files`, given as (name, text), to a cubin. It may include the others.
///
/// A cubin, unlike PTX, loads on a driver that is older than the compiler within a major version.
pub fn compile(library: &Library, files: &[(&str, &str)], options: &[String]) -> Result<Vec<u8>> {
    let names = CTexts::new(files.iter().map(|file| file.0));
    let texts = CTexts::new(files.iter().map(|file| file.1));
    let flags = CTexts::new(options.iter().map(String::as_str));
    // SAFETY: the types are those of nvrtc.h.
    let (create, compile, destroy, explain, log, cubin) = unsafe {
        (
            library.symbol::<Create>("nvrtcCreateProgram")?,
            library.symbol::<Compile>("nvrtcCompileProgram")?,
            library.symbol::<Destroy>("nvrtcDestroyProgram")?,
            library.symbol::<Explain>("nvrtcGetErrorString")?,
            (library.symbol::<Size>("nvrtcGetProgramLogSize")?, library.symbol::<Read>("nvrtcGetProgramLog")?),
            (library.symbol::<Size>("nvrtcGetCUBINSize")?, library.symbol::<Read>("nvrtcGetCUBIN")?),
        )
    };
    let failure = |status: c_int, log: &[u8]| {
        // SAFETY: NVRTC gives a static string for any status.
        let name = unsafe { owned_text(explain(status)) };
        let advice = if status == INVALID_OPTION { " (it may be older than the GPU: install a newer one)" } else { "" };
        let log = String::from_utf8_lossy(log);
        let (path, log) = (library.path.display(), log.trim_end_matches(['\0', '\n']));
        Error::Device(format!("{path} cannot compile the kernels{advice}: {name}\n{log}"))
    };

    let mut program = null_mut();
    // SAFETY: each list is as long as its count says, and each text ends in a zero and outlives the program.
    let status = unsafe {
        let (texts, names) = (&texts.pointers, &names.pointers);
        create(&mut program, texts[0], names[0], files.len() as c_int - 1, texts[1..].as_ptr(), names[1..].as_ptr())
    };
    if status != 0 {
        return Err(failure(status, &[]));
    }
    let output = move |(size, read): (Size, Read)| {
        let mut length = 0;
        // SAFETY: the program is live, and the buffer is as long as NVRTC asks.
        unsafe {
            let measured = size(program, &mut length);
            let mut bytes = vec![0u8; length];
            let status = if measured == 0 && length > 0 { read(program, bytes.as_mut_ptr().cast()) } else { measured };
            if status == 0 { Ok(bytes) } else { Err(failure(status, &[])) }
        }
    };
    // SAFETY: the program is live, and the list is as long as its count says.
    let outcome = match unsafe { compile(program, options.len() as c_int, flags.pointers.as_ptr()) } {
        0 => output(cubin),
        status => Err(failure(status, &output(log).unwrap_or_default())),
    };
    // SAFETY: the program is live, and is not used again.
    unsafe { destroy(&mut program) };
    outcome
}

/// A C array of C strings.
struct CTexts {
    pointers: Vec<*const c_char>,
    _texts: Vec<CString>,
}

impl CTexts {
    fn new<'a>(texts: impl Iterator<Item = &'a str>) -> Self {
        let texts: Vec<_> = texts.map(|text| CString::new(text).expect("our sources have no zero")).collect();
        Self { pointers: texts.iter().map(|text| text.as_ptr()).collect(), _texts: texts }
    }
}

//! tokenizer.h over Hugging Face's `tokenizers`, which is what `castiron.llm` uses. From `..`:
//!
//!   cargo build --release --manifest-path tokenizers/Cargo.toml
//!   cc generate.c tokenizers/target/release/libtokenizer.a -lm \
//!     $(pkg-config --cflags --libs castiron) -o generate
//!   ./generate llm.iron "Once upon a time" 32

use std::ffi::{c_char, CStr};
use std::slice::from_raw_parts;

use tokenizers::Tokenizer;

unsafe fn write<T: Copy>(result: &[T], to: *mut T, room: usize) -> i64 {
    for (place, item) in result.iter().take(room).enumerate() {
        to.add(place).write(*item);
    }
    result.len() as i64
}

#[no_mangle]
unsafe extern "C" fn tokenizer_open(json: *const u8, bytes: usize) -> Option<Box<Tokenizer>> {
    let mut tokenizer = Tokenizer::from_bytes(from_raw_parts(json, bytes)).ok()?;
    tokenizer.with_padding(None).with_truncation(None).ok()?;
    Some(Box::new(tokenizer))
}

#[no_mangle]
extern "C" fn tokenizer_close(_: Option<Box<Tokenizer>>) {}

#[no_mangle]
unsafe extern "C" fn tokenizer_encode(
    tokenizer: &Tokenizer,
    text: *const c_char,
    tokens: *mut i64,
    room: usize,
) -> i64 {
    let text = CStr::from_ptr(text).to_str();
    let Ok(Ok(encoding)) = text.map(|text| tokenizer.encode(text, true)) else {
        return -1;
    };
    let ids: Vec<i64> = encoding.get_ids().iter().map(|&id| id.into()).collect();
    write(&ids, tokens, room)
}

#[no_mangle]
unsafe extern "C" fn tokenizer_decode(
    tokenizer: &Tokenizer,
    tokens: *const i64,
    count: usize,
    text: *mut u8,
    room: usize,
) -> i64 {
    let tokens = from_raw_parts(tokens, count);
    let ids: Vec<u32> = tokens.iter().map(|&id| id as u32).collect();
    let decoded = tokenizer.decode(&ids, true);
    decoded.map_or(-1, |decoded| write(decoded.as_bytes(), text, room))
}

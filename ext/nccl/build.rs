fn main() {
    // The soname lets it take NCCL's place. It has threads of its own, so it must never be unloaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libnccl.so.2,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}

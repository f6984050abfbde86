fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=abide");
    // protox stands in for protoc, so a build needs nothing but Rust.
    let mut compiler = protox::Compiler::new(["."])?;
    compiler.include_source_info(true).open_files([
        "abide/v1/abide.proto",
        "abide/v1/access.proto",
        "abide/v1/peers.proto",
        "abide/v1/sandbox.proto",
    ])?;
    std::fs::write(format!("{}/descriptors.bin", std::env::var("OUT_DIR")?), compiler.encode_file_descriptor_set())?;
    tonic_prost_build::configure().btree_map(".").compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=api");
    // protox stands in for protoc, so a build needs nothing but Rust.
    tonic_prost_build::configure().btree_map(".").compile_fds(protox::compile(["abide/v1/abide.proto"], ["api"])?)?;
    Ok(())
}

//! Exports a name that only jumps to a function.

/// The compiler sees no body behind the name. So it can't inline the function into this library's own calls of that
/// name, which the loader may have to bind to another library's definition.
macro_rules! export_jump {
    ($name:ident => $body:path) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!("jmp {}", sym $body);
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!("b {}", sym $body);
            #[cfg(target_arch = "riscv64")]
            std::arch::naked_asm!("tail {}", sym $body);
        }
    };
}
pub(crate) use export_jump;

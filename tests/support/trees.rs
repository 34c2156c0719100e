//! Fat trees of any size.

/// A topology with `down` hosts on each leaf, and a cable from each leaf to each spine.
pub fn fat_tree(leaves: u32, spines: u32, down: u32) -> String {
    let hosts = leaves * down;
    format!(
        "[[node]]\nname = 'node[1-{hosts}]'\ndevice.model = 'connectx-6'\n\
         device.port.addresses = '100.64.{{n/256}}.{{n%256}}/16'\n\
         [[switch]]\nname = 'leaf[1-{leaves}]'\n[[switch]]\nname = 'spine[1-{spines}]'\n\
         [[cable]]\nfrom = 'node[1-{hosts}]'\nto = 'leaf[1-{leaves}]'\n\
         [[cable]]\nfrom = 'leaf[1-{leaves}]'\nto_each = 'spine[1-{spines}]'\n"
    )
}

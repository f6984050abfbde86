//! Which IP addresses belong to the public internet.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// Azure serves its virtual machines' configuration here, although the address is in a public range.
const AZURE_PLATFORM_ADDRESS: Ipv4Addr = Ipv4Addr::new(168, 63, 129, 16);

/// Follows IANA's registries of addresses for special purposes.
pub fn is_public(address: IpAddr) -> bool {
    match without_translation(address) {
        IpAddr::V4(address) => is_public_v4(address),
        IpAddr::V6(address) => is_public_v6(address),
    }
}

/// Gives the IPv4 address that an IPv4-mapped, NAT64 or 6to4 address leads to. Any other address is returned as it is.
pub(crate) fn without_translation(address: IpAddr) -> IpAddr {
    let IpAddr::V6(v6) = address else { return address };
    match v6.segments() {
        [0, 0, 0, 0, 0, 0xffff, high, low] | [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
            Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into()
        }
        _ => address,
    }
}

fn is_public_v4(address: Ipv4Addr) -> bool {
    let is_reserved =
        matches!(address.octets(), [0 | 224.., ..] | [100, 64..128, ..] | [192, 0, 0, _] | [198, 18 | 19, ..]);
    !(is_reserved
        || address.is_private()
        || address.is_loopback()
        || address.is_link_local()
        || address.is_documentation()
        || address == AZURE_PLATFORM_ADDRESS)
}

fn is_public_v6(address: Ipv6Addr) -> bool {
    match address.segments() {
        // These are the protocol assignments, which include Teredo, and the range for documentation.
        [0x2001, ..0x200 | 0xdb8, ..] => false,
        [first, ..] => (0x2000..0x3fff).contains(&first),
    }
}

//! Rules for nftables on the server's host.

use super::Lab;

/// A base chain, which is made when it gets its first rule.
#[derive(Clone, Copy, Debug)]
pub enum Chain {
    /// The interface's ingress hook, in the netdev family.
    Ingress,
    /// Prerouting, before conntrack.
    Raw,
    /// Address translation in prerouting.
    Dnat,
    Input,
    /// Address translation in the input hook.
    InputSnat,
    Output,
    /// The output hook, after which a changed packet is routed again.
    Reroute,
    Postrouting,
    /// Address translation in postrouting.
    Snat,
    /// The interface's egress hook, in the netdev family.
    Egress,
}

impl Chain {
    /// Returns the family of the chain's table, and the chain's type and hook.
    fn declaration(self) -> (&'static str, &'static str) {
        match self {
            Self::Ingress => ("netdev", "type filter hook ingress device $iface priority 0"),
            Self::Raw => ("inet", "type filter hook prerouting priority -300"),
            Self::Dnat => ("inet", "type nat hook prerouting priority -100"),
            Self::Input => ("inet", "type filter hook input priority 0"),
            Self::InputSnat => ("inet", "type nat hook input priority 100"),
            Self::Output => ("inet", "type filter hook output priority 0"),
            Self::Reroute => ("inet", "type route hook output priority -150"),
            Self::Postrouting => ("inet", "type filter hook postrouting priority 0"),
            Self::Snat => ("inet", "type nat hook postrouting priority 100"),
            Self::Egress => ("netdev", "type filter hook egress device $iface priority 0"),
        }
    }
}

impl Lab {
    /// Appends a rule to a chain of the table `lab`. The rule may use [the variables of scripts](Self::run), and it
    /// does not apply to markers.
    #[track_caller]
    pub fn add_rule(&self, chain: Chain, rule: &str) {
        let (family, hook) = chain.declaration();
        self.on_server(&format!(
            "nft -f - <<END
                table {family} lab {{
                    chain {chain:?} {{
                        {hook};
                        $ip saddr $witness accept
                        $ip daddr $witness accept
                        {rule}
                    }}
                }}\nEND"
        ));
    }

    /// Makes an empty set of addresses or ports in the table `inet lab`. Its elements may have time-outs.
    #[track_caller]
    pub fn add_set(&self, name: &str, key: &str) {
        self.on_server(&format!(
            r#"nft "add table inet lab; add set inet lab {name} {{ typeof {key}; flags timeout; }}""#
        ));
    }
}

//! A negotiation's journal: signed entries, each of which names the hash of the one before.

use std::collections::{BTreeMap, BTreeSet};

use abide_proto::id::Digest;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    PeerError, PeerErrorCode, check_text,
    signing::{Signable, Signed},
};

pub const MAX_SIGNERS: usize = 16;
/// Beyond this many entries it takes only signatures, so that it can still be settled.
const MAX_ENTRIES: usize = 100;
const MAX_TOPIC_BYTES: usize = 1 << 10;
const MAX_TERMS_BYTES: usize = 16 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NegotiationEntry {
    pub org: String,
    pub negotiation: String,
    /// From 1.
    pub seq: u32,
    pub previous: Option<Digest>,
    pub author: String,
    #[serde(flatten)]
    pub act: NegotiationAction,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum NegotiationAction {
    Open { topic: String, signers: BTreeSet<String> },
    Offer { terms: String },
    Sign { offer: Digest },
}

impl Signable for NegotiationEntry {
    const PURPOSE: &str = "abide/negotiation/1";
}

impl NegotiationEntry {
    pub fn hash(&self) -> Digest {
        Digest::of_json(&json!(self))
    }
}

/// A negotiation as it is stored, and as it crosses the API.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Journal {
    pub org: String,
    pub id: String,
    pub entries: Vec<Signed<NegotiationEntry>>,
    /// The hash of the last entry. It is stored separately, so that a truncated journal is detected.
    pub head: Option<Digest>,
    /// The public keys of its parties.
    pub keys: BTreeMap<String, String>,
}

/// The state that results from a verified journal.
#[derive(Default)]
pub struct Negotiation {
    org: String,
    pub id: String,
    entries: Vec<NegotiationEntry>,
    signers: BTreeSet<String>,
    /// The offers by hash, each with the peers who have signed it.
    offers: BTreeMap<Digest, BTreeSet<String>>,
    pub settled: Option<Digest>,
}

impl Journal {
    /// Checks every signature and every link.
    pub fn verify(&self) -> Result<Negotiation, PeerError> {
        let mut negotiation = Negotiation { org: self.org.clone(), id: self.id.clone(), ..Default::default() };
        let altered = |seq| {
            let id = &self.id;
            PeerErrorCode::JournalAltered
                .because(format!("entry {seq} of negotiation {id} is not as it was signed; open a new one"))
        };
        for (entry, seq) in self.entries.iter().zip(1..) {
            negotiation.append(entry, &self.keys).map_err(|_| altered(seq))?;
        }
        if negotiation.head() == self.head { Ok(negotiation) } else { Err(altered(self.entries.len() + 1)) }
    }
}

impl Negotiation {
    pub fn length(&self) -> u32 {
        self.entries.len() as u32
    }

    fn head(&self) -> Option<Digest> {
        self.entries.last().map(NegotiationEntry::hash)
    }

    /// Who has opened it, and who has to sign.
    pub fn parties(&self) -> BTreeSet<&String> {
        self.entries.first().map(|first| &first.author).into_iter().chain(&self.signers).collect()
    }

    /// The entry that would come next.
    pub fn draft(&self, author: &str, act: NegotiationAction) -> NegotiationEntry {
        let org = self.org.clone();
        let negotiation = self.id.clone();
        NegotiationEntry { org, negotiation, seq: self.length() + 1, previous: self.head(), author: author.into(), act }
    }

    /// The whole hash of the one offer whose hash starts so.
    pub fn offer(&self, start: &str) -> Result<Digest, PeerError> {
        match self.offers.keys().filter(|hash| hash.as_str().starts_with(start)).collect::<Vec<_>>()[..] {
            [only] if start.len() >= 8 => Ok(only.clone()),
            _ => Err(PeerErrorCode::NotFound.because("no offer has this hash; negotiation_read has them")),
        }
    }

    pub fn append(
        &mut self,
        signed: &Signed<NegotiationEntry>,
        keys: &BTreeMap<String, String>,
    ) -> Result<(), PeerError> {
        let entry @ NegotiationEntry { author, act, .. } = &signed.content;
        let refuse = |why: &str| Err(PeerErrorCode::Refused.because(why));
        if !self.entries.is_empty() && !self.parties().contains(author) {
            return refuse("you are no party to this negotiation");
        } else if !keys.get(author).is_some_and(|key| signed.is_by(key)) {
            return Err(PeerErrorCode::BadSignature.because(format!("the entry is not signed by {author}")));
        } else if let Some(offer) = &self.settled {
            return Err(PeerErrorCode::Settled.because(format!("the negotiation is settled, on the offer {offer}")));
        } else if *entry != self.draft(author, act.clone()) {
            return Err(
                PeerErrorCode::Stale.because("the entry does not follow the journal's last; read it, and try again")
            );
        }
        match (act, self.entries.len()) {
            (NegotiationAction::Open { topic, signers }, 0) => {
                check_text("a topic", topic, MAX_TOPIC_BYTES)?;
                if !(1..=MAX_SIGNERS).contains(&signers.len()) {
                    return refuse(&format!("a negotiation takes 1 to {MAX_SIGNERS} signers"));
                } else if let Some(keyless) = signers.iter().find(|signer| !keys.contains_key(*signer)) {
                    return Err(PeerErrorCode::NoSigner.because(format!("{keyless} has no key, and so cannot sign")));
                }
                self.signers.clone_from(signers);
            }
            (NegotiationAction::Open { .. }, _) | (_, 0) => {
                return refuse("a negotiation is opened once, by its first entry");
            }
            (NegotiationAction::Offer { .. }, MAX_ENTRIES..) => {
                return refuse(&format!("after {MAX_ENTRIES} entries no offer is taken; sign one that has been made"));
            }
            (NegotiationAction::Offer { terms }, _) => {
                check_text("an offer", terms, MAX_TERMS_BYTES)?;
                self.offers.insert(entry.hash(), BTreeSet::new());
            }
            (NegotiationAction::Sign { .. }, _) if !self.signers.contains(author) => {
                return refuse("you are not among its signers");
            }
            (NegotiationAction::Sign { offer }, _) => {
                let Some(signed_by) = self.offers.get_mut(offer) else { return refuse("no offer has this hash") };
                if !signed_by.insert(author.clone()) {
                    return refuse("you have signed this offer already");
                }
                self.settled = (*signed_by == self.signers).then(|| offer.clone());
            }
        }
        self.entries.push(entry.clone());
        Ok(())
    }

    /// The negotiation as a tool shows it, without its first `after` entries.
    pub fn shown(&self, after: u32) -> Value {
        let shown = |entry: &NegotiationEntry| {
            let mut shown = json!(entry.act);
            shown["seq"] = entry.seq.into();
            shown["author"] = json!(entry.author);
            if let Some((hash, signed_by)) = self.offers.get_key_value(&entry.hash()) {
                shown["hash"] = json!(hash);
                shown["signed_by"] = json!(signed_by);
            }
            shown
        };
        json!({
            "negotiation": self.id,
            "state": if self.settled.is_some() { "settled" } else { "open" },
            "settled_on": self.settled,
            "length": self.length(),
            "entries": self.entries.iter().skip(after as usize).map(shown).collect::<Value>(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::signing::Signer;

    fn signer(name: &str) -> Signer {
        Signer::from_seed(&[name.as_bytes()[0]; 32])
    }

    fn add(journal: &mut Journal, author: &str, act: NegotiationAction) -> Result<Digest, PeerErrorCode> {
        let mut negotiation = journal.verify().unwrap();
        let entry = signer(author).sign(negotiation.draft(author, act));
        negotiation.append(&entry, &journal.keys).map_err(|error| error.code)?;
        journal.entries.push(entry.clone());
        Ok(journal.head.insert(entry.content.hash()).clone())
    }

    /// Opened by `c`, for `a` and `b` to sign, with an offer of each.
    fn with_two_offers() -> (Journal, [NegotiationAction; 2]) {
        let keys = ["a", "b", "c", "d"].map(|name| (name.into(), signer(name).public_key())).into();
        let mut journal = Journal { keys, ..Default::default() };
        add(
            &mut journal,
            "c",
            NegotiationAction::Open { topic: "price".into(), signers: ["a".into(), "b".into()].into() },
        )
        .unwrap();
        let signs = ["a", "b"].map(|author| NegotiationAction::Sign {
            offer: add(&mut journal, author, NegotiationAction::Offer { terms: "10".into() }).unwrap(),
        });
        (journal, signs)
    }

    #[test]
    fn it_is_settled_once_when_all_signers_have_signed_one_offer() {
        let (mut journal, [first, second]) = with_two_offers();
        add(&mut journal, "a", first.clone()).unwrap();
        add(&mut journal, "b", second.clone()).unwrap();
        for author in ["a", "c", "d"] {
            assert_eq!(add(&mut journal, author, first.clone()), Err(PeerErrorCode::Refused), "{author}");
        }
        assert_eq!(add(&mut journal, "d", NegotiationAction::Offer { terms: "1".into() }), Err(PeerErrorCode::Refused));
        assert_eq!(journal.verify().unwrap().settled, None);
        add(&mut journal, "b", first.clone()).unwrap();
        assert_eq!(NegotiationAction::Sign { offer: journal.verify().unwrap().settled.unwrap() }, first);
        assert_eq!(add(&mut journal, "a", second), Err(PeerErrorCode::Settled));
    }

    #[test]
    fn any_change_to_a_journal_shows() {
        let changes: [fn(&mut Journal); 6] = [
            |journal| journal.entries[1].content.act = NegotiationAction::Offer { terms: "1".into() },
            |journal| {
                let entry = NegotiationEntry {
                    act: NegotiationAction::Offer { terms: "1".into() },
                    ..journal.entries[1].content.clone()
                };
                journal.entries[1] = signer("a").sign(entry);
            },
            |journal| journal.entries[2] = signer("a").sign(journal.entries[2].content.clone()),
            |journal| journal.entries.swap(1, 2),
            |journal| drop(journal.entries.pop()),
            |journal| journal.id = "another".into(),
        ];
        for change in changes {
            let (mut journal, _) = with_two_offers();
            change(&mut journal);
            assert_eq!(journal.verify().err().map(|error| error.code), Some(PeerErrorCode::JournalAltered));
        }
    }
}

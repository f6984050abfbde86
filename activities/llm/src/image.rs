//! Selects the images that are sent to a model. One that its provider rejects would fail every later request of the session.

use abide_proto::message::{Part, image_type};
use base64::{Engine, prelude::BASE64_STANDARD};

use crate::{CachedMessage, Model};

/// These are Anthropic's limits, which are the tightest. Sizes count the base64 text.
const MAX_IMAGE_BYTES: usize = 5 << 20;
const MAX_SIDE_PIXELS: usize = 8000;
const MAX_IMAGES: usize = 20;
const MAX_TOTAL_BYTES: usize = 20 << 20;

/// The newest images that fit into one request, each with the media type that was detected from its bytes.
pub(crate) struct ImageSelection<'a>(Vec<(&'a str, &'static str)>);

impl<'a> ImageSelection<'a> {
    pub fn new(model: &Model, messages: &[&'a CachedMessage]) -> Self {
        let images = messages.iter().flat_map(|message| &message.parts).rev().filter_map(|part| match part {
            Part::Image { base64, .. } if model.takes_images() => Some((base64.as_str(), media_type(base64)?)),
            _ => None,
        });
        let mut size = 0;
        let fitting = images.take(MAX_IMAGES).take_while(|(base64, _)| {
            size += base64.len();
            size <= MAX_TOTAL_BYTES
        });
        Self(fitting.collect())
    }

    /// Returns the media type of a selected image. The error is the text to send in place of any other.
    pub fn media_type_of(&self, claimed_type: &str, base64: &str) -> Result<&'static str, String> {
        let shown = self.0.iter().find(|(image, _)| std::ptr::eq(*image, base64));
        shown
            .map(|(_, media_type)| *media_type)
            .ok_or_else(|| format!("[An image ({claimed_type}) that cannot be shown to you.]"))
    }
}

fn media_type(base64: &str) -> Option<&'static str> {
    let bytes = BASE64_STANDARD.decode(Some(base64).filter(|base64| base64.len() <= MAX_IMAGE_BYTES)?).ok()?;
    imagesize::blob_size(&bytes).ok().filter(|size| size.width.max(size.height) <= MAX_SIDE_PIXELS)?;
    image_type(&bytes)
}

#[cfg(test)]
mod tests {
    use abide_proto::message::{Message, Role};

    use super::*;
    use crate::Registry;

    #[test]
    fn the_newest_valid_images_are_sent_with_their_real_media_type() {
        let gif = |side: u16| {
            BASE64_STANDARD.encode([&b"GIF89a"[..], &side.to_le_bytes(), &side.to_le_bytes(), &[0; 20]].concat())
        };
        let mut images = vec![gif(1); MAX_IMAGES + 1];
        images.extend([gif(8001), "not an image".into()]);
        let parts = images.into_iter().map(|base64| Part::Image { media_type: "image/png".into(), base64 }).collect();
        let message = CachedMessage::from(Message { role: Role::User, parts });
        let shown = |model| {
            let selection = ImageSelection::new(&Registry::default().model(model).unwrap(), &[&message]);
            let show = |part: &Part| {
                if let Part::Image { base64, .. } = part { selection.media_type_of("", base64).ok() } else { None }
            };
            message.parts.iter().map(show).collect::<Vec<_>>()
        };
        assert_eq!(shown("gpt-5.2"), [vec![None], vec![Some("image/gif"); MAX_IMAGES], vec![None; 2]].concat());
        assert_eq!(shown("ollama/qwen3"), [None; MAX_IMAGES + 3]);
    }
}

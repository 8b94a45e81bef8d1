// Signed envelopes, and the chain of roots that leads to the charter. See docs/protocol.md.
import { createHash, createPublicKey, verify } from 'node:crypto'
import { decode } from '@msgpack/msgpack'

const PAYLOAD_START = 65

export function check (condition, problem) {
  if (!condition) throw new Error(problem)
}

const same = (one, other) => Buffer.compare(one, other) === 0

/** The envelope's message, if `key` signed it for this purpose and network. */
export function open (envelope, key, purpose, network) {
  check(envelope.length >= PAYLOAD_START && envelope[0] === 1, `the ${purpose} is not a signed envelope of format 1`)
  const payload = envelope.subarray(PAYLOAD_START)
  const signed = Buffer.concat([Buffer.from(`peerloom/1/${purpose}\0`), network, payload])
  const jwk = { kty: 'OKP', crv: 'Ed25519', x: Buffer.from(key).toString('base64url') }
  const genuine = verify(null, signed, createPublicKey({ key: jwk, format: 'jwk' }), envelope.subarray(1, PAYLOAD_START))
  check(genuine, `the ${purpose} is not signed by the expected key`)
  const message = decode(payload)
  check(message.format === 1, `the ${purpose} has format ${message.format}`)
  return message
}

export function verifyBundle (bundle) {
  const first = bundle.roots[0].subarray(PAYLOAD_START)
  const network = createHash('sha256').update(first).digest()
  const roots = []
  for (const envelope of bundle.roots) {
    roots.push(open(envelope, (roots.at(-1) ?? decode(first)).root_key, 'root', network))
    check(roots.at(-1).number === roots.length, 'the roots are out of order')
  }
  const { admission_key: admissionKey, release_key: releaseKey } = roots.at(-1)
  const charter = open(bundle.charter, admissionKey, 'charter', network)
  check(charter.root_number === roots.length, 'the charter is for another root')
  const epoch = roots.findLastIndex(root => !same(root.release_key, releaseKey)) + 2
  return { bundle, network, charter, releaseKey, epoch }
}

export function readNetworkFile (text) {
  const { format, bundle } = JSON.parse(text)
  check(format === 1, `the network file has format ${format}`)
  const bytes = base64 => Buffer.from(base64, 'base64')
  return verifyBundle({ roots: bundle.roots.map(bytes), charter: bytes(bundle.charter) })
}

/** The newer of what is trusted and a bundle from a peer. */
export function advance (trust, bundle) {
  const other = verifyBundle(bundle)
  const shared = trust.bundle.roots.slice(0, bundle.roots.length)
  check(shared.every((root, place) => same(root, bundle.roots[place])), 'the chain of roots is not the trusted one')
  const lead = other.charter.root_number - trust.charter.root_number || other.charter.number - trust.charter.number
  return lead > 0 ? other : trust
}

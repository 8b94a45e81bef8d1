// Dialling an edge, and calling its methods. See docs/protocol.md.
import { noise } from '@chainsafe/libp2p-noise'
import { yamux } from '@chainsafe/libp2p-yamux'
import { publicKeyFromRaw } from '@libp2p/crypto/keys'
import { peerIdFromPublicKey } from '@libp2p/peer-id'
import { tcp } from '@libp2p/tcp'
import { decode, encode } from '@msgpack/msgpack'
import { multiaddr } from '@multiformats/multiaddr'
import { byteStream } from 'it-byte-stream'
import { createLibp2p } from 'libp2p'
import { check } from './trust.js'

const [REQUEST, ANSWER, REFUSAL] = [1, 2, 4]
const HEADER_BYTES = 6
const ANSWER_BYTES_MAX = 8 * 2 ** 20
const TIMEOUT_MS = 60_000

export function startNode () {
  return createLibp2p({ transports: [tcp()], connectionEncrypters: [noise()], streamMuxers: [yamux()] })
}

/** libp2p refuses the connection unless the other end holds the member's key. */
export function dial (node, member) {
  const peer = peerIdFromPublicKey(publicKeyFromRaw(member.key))
  const addresses = member.addresses.map(address => multiaddr(`${address}/p2p/${peer}`))
  return node.dial(addresses, { signal: AbortSignal.timeout(TIMEOUT_MS) })
}

export async function call (connection, method, request) {
  const options = { signal: AbortSignal.timeout(TIMEOUT_MS) }
  const stream = await connection.newStream('/peerloom/rpc/1.0.0', options)
  try {
    const bytes = byteStream(stream)
    const read = async count => Buffer.from((await bytes.read({ ...options, bytes: count })).subarray())
    const [name, body, header] = [Buffer.from(method), encode(request), Buffer.alloc(HEADER_BYTES)]
    header.set([REQUEST, name.length])
    header.writeUInt32BE(body.length, 2)
    await bytes.write(Buffer.concat([header, name, body]), options)

    const reply = await read(HEADER_BYTES)
    check(reply.readUInt32BE(2) <= ANSWER_BYTES_MAX, `the answer to ${method} is too large`)
    const message = decode(await read(reply.readUInt32BE(2)))
    check(reply[0] !== REFUSAL, `${method} was refused: ${message.reason} ${message.detail ?? ''}`)
    check(reply[0] === ANSWER, `${method} got a frame of kind ${reply[0]}`)
    return message
  } finally {
    stream.abort(new Error('finished'))
  }
}
